"""Six maps on axes of your own: `python gallery.py [PICTURE]`. This drew docs/gallery.png."""

import sys

from matplotlib.figure import Figure

import safeagent as sa
import safeagent.gym
from safeagent import report

balance = sa.Formulation(
    state={"theta": [-0.5, 0.5], "omega": [-1, 1]},
    input={"u": [-20, 20]},
    flow={"theta": "omega", "omega": "15 * sin(theta) + 3 * u"},
    timing={"period": 0.01, "duration": 0.5},
    task={
        "lyapunov": "2 * theta**2 + theta * omega / 10 + omega**2 / 2",
        "goal": "theta**2 + omega**2 <= 0.0025",
        "start": {"theta": [-0.2, 0.2], "omega": [-0.2, 0.2]},
    },
    actions={"pd": {"u": "-10 * theta - 15 * omega"}},
)
fast, slow = sa.verify(balance), sa.verify(balance.replace(timing={"period": 0.05}))
swing = sa.verify(sa.load("pendulum-mixed"))
car, pole = (safeagent.gym.make(name).shield.certificate for name in ("MountainCar-v0", "CartPole-v1"))

figure = Figure(figsize=(12.6, 7.8), layout="constrained")
axes = iter(figure.subplots(2, 3).flat)

run = sa.simulate(swing.formulation, swing.formulation.actions[0])
first = report.plot_path(run, next(axes), linewidth=0.9, label="a swing-up")
report.plot_region(swing, first).set_title("Pendulum: proved to swing up from anywhere")
report.plot_action(swing, "plus", next(axes)).set_title("Where a constant torque descends")
report.plot_region(car, next(axes)).set_title("MountainCar: a synthesized Lyapunov function")
report.plot_region(fast, next(axes)).set_title("PD control at 100 Hz: proved")
report.plot_action(slow, "pd", next(axes)).set_title("The same law at 20 Hz: refuted")
report.plot_action(pole, "left", next(axes), plane=("theta", "omega")).set_title("CartPole: where pushing left is safe")

figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "gallery.png", dpi=100)
