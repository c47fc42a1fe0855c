from types import SimpleNamespace

import numpy as np
import pytest
import sympy as sp
from scipy.linalg import expm
from sympy.physics import mechanics

import safeagent as sa
from safeagent.numeric.compile import Compiled

x, angle, v = mechanics.dynamicsymbols("x angle v")
force, length = sp.symbols("force length")


def rates(tables, point):
    core = sa.Formulation(**tables, claims=[{"show": "1 > 0"}]).core
    return Compiled(core.dynamics, [*core.symbols, *(u.symbol for u in core.inputs)])(point)


def cart_and_pole(**options):
    """A cart of mass 2, and a unit mass on a rod that stands upright at angle 0, in gravity 10."""
    dx, da = x.diff(), angle.diff()
    energy = 3 * dx**2 / 2 + length * dx * da * sp.cos(angle) + length**2 * da**2 / 2 - 10 * length * sp.cos(angle)
    ground, cart = mechanics.ReferenceFrame("N"), mechanics.Point("cart")
    cart.set_vel(ground, dx * ground.x)
    return mechanics.LagrangesMethod(energy, [x, angle], [(cart, force * ground.x)], frame=ground, **options)


def test_lagranges_cart_and_pole_has_the_textbook_accelerations():
    (method := cart_and_pole()).form_lagranges_equations()
    tables = sa.from_mechanics(method, {x: [-1, 1]}, {force: [-5, 5]}, {length: 0.5})
    assert list(tables["state"]) == ["x", "angle", "x_dot", "angle_dot"]
    s, c = np.sin(0.3), np.cos(0.3)
    cart = (4 + s * (0.5 * 2**2 - 10 * c)) / (2 + s**2)
    assert rates(tables, [0, 0.3, 1, 2, 4]) == pytest.approx([1, 2, cart, (10 * s - cart * c) / 0.5])


def test_a_system_of_joints_keeps_its_own_speeds():
    wall, block = mechanics.RigidBody("wall"), mechanics.Particle("block", mass=2)
    system = mechanics.System.from_newtonian(wall)
    system.add_joints(mechanics.PrismaticJoint("slide", wall, block, x, v))
    system.add_loads((block.masscenter, (force - 8 * x - v) * wall.x))
    system.form_eoms()
    assert rates(sa.from_mechanics(system, input={force: [-1, 1]}), [1, 3, 1]) == pytest.approx([3, -5])


def test_equations_that_are_not_formed_or_are_constrained_are_refused():
    with pytest.raises(sa.ModelError, match="form_lagranges_equations"):
        sa.from_mechanics(cart_and_pole())
    (method := cart_and_pole(hol_coneqs=[x - angle])).form_lagranges_equations()
    with pytest.raises(sa.ModelError, match="constraints"):
        sa.from_mechanics(method)


A, B, K = np.array([[0, 1], [2, -0.1]]), np.array([[0], [1.0]]), np.array([[4, 2.5]])


@pytest.mark.parametrize(("dt", "closed"), [(0, expm(A - B @ K)), (0.1, A - B @ K), (True, A - B @ K)])
def test_a_linear_loop_follows_its_matrices(dt, closed):
    tables = sa.from_control(SimpleNamespace(A=A, B=B, dt=dt), gains=K, quadratic=[[2, 1], [1, 3]])
    run = sa.simulate(sa.Formulation(**tables, task={"lyapunov": "V", "level": 1}), start=[1, -2], repeat=1)
    assert run.states[-1] == pytest.approx(closed @ [1, -2])
    assert run.lyapunov[0] == 10


@pytest.mark.parametrize("limits", [[-1, "inf"], {"range": [-1, "inf"]}, {"low": -1, "high": "inf"}])
def test_a_gain_can_saturate(limits):
    tables = sa.from_control(SimpleNamespace(A=A, B=B, dt=1), input={"f": limits}, gains={"k": K}, saturate=True)
    assert sa.simulate(sa.Formulation(**tables, task={}), "k", [1, 0], repeat=1).inputs[0] == [-1]


@pytest.mark.parametrize("options", [{"gains": K.T}, {"state": {"p": [0, 1]}}, {"gains": [[1, np.nan]]}])
def test_a_matrix_or_a_list_of_names_that_does_not_fit_is_refused(options):
    with pytest.raises(sa.ModelError, match=next(iter(options))):
        sa.from_control(SimpleNamespace(A=A, B=B), **options)


LABELLED = SimpleNamespace(A=A, B=np.eye(2), state_labels=["pos", "vel"], input_labels=["f", "h"])


def test_names_that_are_the_systems_labels_are_matched_by_name():
    ranges = {"state": {"vel": [-1, 1], "pos": [-5, 5]}, "input": {"h": [-9, 9], "f": [-8, 8]}}
    tables = sa.from_control(LABELLED, **ranges, gains=[[1, 0], [0, 0]], quadratic=[[1, 0], [0, 0]])
    assert rates(tables, [1, 10, 100, 1000]) == pytest.approx([119.9, 1001])
    assert (tables["actions"]["feedback"], tables["define"]) == (
        {"f": "-1.0 * pos", "h": "0"},
        {"V": "1.0 * pos * pos"},
    )


def test_a_label_in_the_wrong_place_is_refused():
    with pytest.raises(sa.ModelError, match="vel is number 1 here"):
        sa.from_control(LABELLED, state={"vel": [-1, 1], "position": [-5, 5]})


def test_what_the_equations_of_motion_assumed_is_held_to_the_ranges():
    r = mechanics.dynamicsymbols("r", positive=True)
    (method := mechanics.LagrangesMethod(r.diff() ** 2 / 2 - sp.Abs(r), [r])).form_lagranges_equations()
    assert rates(sa.from_mechanics(method, {"r": [1, 2]}), [1, 0]) == pytest.approx([0, -1])
    with pytest.raises(sa.ModelError, match="r is assumed positive"):
        rates(sa.from_mechanics(method, {"r": [-2, 2]}), [-1, 0])
