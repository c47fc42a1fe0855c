"""Plan a way round a wall, first for a formulation behind its shield and then for plain Python functions."""

import safeagent as sa

MOVES = {"east": (1, 0), "west": (-1, 0), "north": (0, 1), "south": (0, -1)}

maze = sa.Formulation(
    state={"x": {"range": [0, 7], "integer": True}, "y": {"range": [0, 7], "integer": True}},
    input={"dx": [-1, 1], "dy": [-1, 1]},
    step={"x": "x + dx", "y": "y + dy"},
    actions={name: {"dx": dx, "dy": dy} for name, (dx, dy) in MOVES.items()},
    task={
        "lyapunov": "14 - x - y",
        "goal": "x == 7 and y == 7",
        "safe": "not (x == 4 and 1 <= y <= 6)",
        "start": {"x": 1, "y": 0},
    },
    cost={"rate": "1 if x == 0 or y == 7 else 4"},  # A road runs up the west side and along the top.
)
certificate = sa.verify(maze.replace(task={"level": 14})).certificate

# The road begins with a step away from the goal, which strict descent forbids.
for free_steps in (0, 1):
    plan = sa.search(sa.Shield(certificate, free_steps=free_steps), announce=print)
    print(f"With {free_steps} free steps the cost is {plan.cost:g}: {' '.join(plan.actions)}\n")


def successors(cell):
    for name, (dx, dy) in MOVES.items():
        x, y = cell[0] + dx, cell[1] + dy
        if 0 <= x <= 7 and 0 <= y <= 7 and not (x == 4 and 1 <= y <= 6):
            yield name, (x, y)


problem = sa.SearchProblem(
    start=(1, 0),
    successors=successors,
    goal=lambda cell: cell == (7, 7),
    cost=lambda cell, action, after: 1 if cell[0] == 0 or cell[1] == 7 else 4,
)
print(f"As Python functions the cost is {sa.search(problem).cost:g}.")
