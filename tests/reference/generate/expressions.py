"""Random expressions. Their constants lie on a coarse grid, so that states on that grid meet their corners."""

SMOOTH = ["{a} * {b}", "({a} + {b})", "({a} - {b})", "{a}**2", "{a}**3", "sin(3 * {a})", "cos({a})", "tanh({a})"]
SMOOTH += ["atan({a})", "exp(-{a}**2)", "{a} / (1 + {b}**2)", "sigmoid({a})", "2**{a}", "sin(pi * {a})", "-{a}"]
KINKED = ["abs({a})", "min({a}, {b})", "max({a}, {c}, {b})", "clip(3 * {a}, -1, 0.5)", "relu({a} - {c})"]
JUMPING = ["sign({a})", "sign({a} - {c})", "({a} if {p} else {b})", "({c} if {p} else 1)", "floor({k} * {a}) / {k}"]
JUMPING += [
    "ceil({a} * {k}) / {k}",
    "({a} % {d})",
    "({a} // {d}) * {d}",
    "({p})",
    "wrap(4 * {a})",
    "atan2({a}, {b} - {c})",
]
PARTIAL = ["{a} / {b}", "{c} / ({a} - {c})", "sqrt({a})", "log({a})", "sqrt(abs({a}))", "log(abs({a}))", "asin({a})"]
PARTIAL += [
    "acos(2 * {a})",
    "tan({a})",
    "{a}**0.5",
    "abs({a})**1.5",
    "{a}**(1/3)",
    "{a}**-2",
    "{a} / {a}",
    "0 * log({a})",
]
PARTIAL += ["(sqrt({a}) if {a} >= 0 else {c})", "({c} if {a} == 0 else sin({a}) / {a})", "sqrt({a})**2", "({a} % {b})"]
FURTHER = ["sinh({a})", "cosh({a})", "asinh({a})", "erf({a})", "softplus({a})", "silu({a})", "gelu({a})", "elu({a})"]
FURTHER += ["cbrt({a})", "acosh(1 + {a})", "atanh({a})"]
ARRAYS = ["[{a}, {b}] @ [{c}, {d}]", "(M @ [{a}, {b}])[-1]", "([{a}, {b}] @ M.T @ M)[0]", "norm([{a}, {b}] - M[0])"]
ARRAYS += ["min(abs({a} - h) for h in M[:, 1])", "sum(M * [{a}, {b}])", "max(M * [{a}, {c}], axis=1)[0]"]
ARRAYS += ["sum(where([{a}, {b}] > {c}, [{b}, 1], M[1]))", "[1 / {a}, {b}][1]", "(all(abs([{a}, {b}]) <= [{d}, 1]))"]
ARRAYS += ["(any(1 / h > {c} for h in [{a}, {b}]))", "sum(k * h for k, h in zip(M[0], [{a}, {b}]))"]
ARRAYS += ["sum([tanh(k * {a}) for k in range(3) if k != 1])", "sum(([{a}, {b}] + [{c}, {a}])[[1, 1, 0]][:2])"]
ARRAYS += ["sum(row * {a} for row in M)[1]", "(M * {a} @ M)[0, 1]", "sum(sqrt([{a}, {b}])[1:])", "norm(M + {a})"]
WHOLE = ["({a} + {b})", "({a} - {k})", "{a} * {b}", "abs({a})", "min({a}, {k})", "sign({a} - {k})", "({a} % {k})"]
WHOLE += ["({a} // {k})", "({a} if {a} < {b} else {k})", "({a} == {b})", "(-{a} // {k})", "floor({a} * {d})"]
QUOTIENTS = ["({k} * {a} // {b})", "floor({a} * {k} / {b})", "ceil({k} * {a} / {b})", "({k} * {a} % {b})"]
QUOTIENTS += ["floor({a} / {b} * {k})", "({a} * {b} // {b})", "({k} * {a} / {b} >= {a})", "ceil({a} * {d} * {k})"]
RELATIONS = ["<=", ">=", "<", ">", "<=", ">=", "==", "!="]


def chance(rng, percent):
    """True for so many draws in a hundred. The least draw gives False, which is the simpler formulation."""
    return rng.randrange(100) >= 100 - percent


def grid(rng):
    return rng.choice([0, 0.5, -0.5, 0.1, 0.3, -0.3, 0.2, 0.7, -0.6, 1, -1, 0.25])


def operand(text):
    """`text`, fit to stand beside any operator."""
    return text if text.isidentifier() else f"({text})"


def filled(rng, form, part, condition=None):
    """`form`, with {a} and {b} from `part`, and {p} from `condition`. {c} is a constant, {d} a step, {k} a count."""
    makers = {"a": lambda: operand(part()), "b": lambda: operand(part()), "p": condition}
    makers |= {"c": lambda: operand(str(grid(rng))), "d": lambda: rng.choice([0.5, 0.1, 0.3, 0.7])}
    makers |= {"k": lambda: rng.choice([2, 3, 10, 7, 100])}
    return form.format(**{key: make() for key, make in makers.items() if f"{{{key}}}" in form})


def number(rng, names, depth, forms):
    """An expression in `names`, which may be any text that has a value."""
    if depth == 0 or chance(rng, 15):
        return rng.choice(names)
    return filled(
        rng, rng.choice(rng.choice(forms)), lambda: number(rng, names, depth - 1, forms),
        lambda: condition(rng, names, depth - 1, forms),
    )  # fmt: skip


def condition(rng, names, depth, forms):
    def comparison():
        return f"{number(rng, names, depth, forms)} {rng.choice(RELATIONS)} {grid(rng)}"

    match rng.randrange(10):
        case 6:
            return f"{comparison()} and {comparison()}"
        case 7:
            return f"{comparison()} or {comparison()}"
        case 8:
            return f"not {comparison()}"
        case 9:
            return f"-0.5 {rng.choice(['<', '<='])} {comparison()}"
    return comparison()


def whole(rng, names, depth):
    """An expression that is whole wherever `names` are."""
    if depth == 0:
        return rng.choice(names)
    return filled(rng, rng.choice(WHOLE), lambda: whole(rng, names, depth - 1))


def quotient(rng, dividend, divisor):
    """A whole number that is got by dividing."""
    parts = iter([dividend, divisor] * 2)
    return filled(rng, rng.choice(QUOTIENTS), lambda: next(parts))
