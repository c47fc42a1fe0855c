"""The ways in which the same tables reach the product. Whichever is taken, they mean the same."""

import ast
import json
import operator
import pickle
import tempfile
from pathlib import Path

import numpy as np
import sympy as sp

import safeagent as sa
from tests.reference.generate.expressions import chance
from tests.reference.meaning.expressions import parse, spelled

NAMED_TABLES = ("state", "input", "uncertain", "noise", "sensor", "actuator", "flow", "step", "reset")
OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
OPERATORS |= {ast.Mod: sp.Mod, ast.FloorDiv: lambda x, y: sp.floor(x / y), ast.Pow: operator.pow}
RELATIONS = {ast.Lt: sp.Lt, ast.LtE: sp.Le, ast.Gt: sp.Gt, ast.GtE: sp.Ge, ast.Eq: sp.Eq, ast.NotEq: sp.Ne}
FUNCTIONS = {name: getattr(sp, name) for name in ("sin", "cos", "tanh", "atan", "exp", "sign", "floor")}
FUNCTIONS |= {"abs": sp.Abs, "min": sp.Min, "max": sp.Max, "ceil": sp.ceiling}


def as_toml(tables):
    def text(entry):
        if isinstance(entry, dict):
            return "{ " + ", ".join(line(key, value) for key, value in entry.items()) + " }"
        return f"[{', '.join(map(text, entry))}]" if isinstance(entry, list) else json.dumps(entry, ensure_ascii=False)

    def line(key, value):
        return f"{key if key.isascii() and key.isidentifier() else text(key)} = {text(value)}"

    sections = [
        [f"[[{name}]]" if isinstance(table, list) else f"[{name}]", *(line(*pair) for pair in row.items())]
        for name, table in tables.items()
        for row in (table if isinstance(table, list) else [table])
    ]
    return "\n\n".join(map("\n".join, sections)) + "\n"


def directly(rng, tables):
    networks = {
        name: sa.Network(list(map(np.array, net["weights"])), list(map(np.array, net["biases"])), net["activation"])
        for name, net in tables.get("networks", {}).items()
    }
    return sa.Formulation(**(tables | ({"networks": networks} if networks else {})))


def _loaded(data, define=None):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "random.toml").write_bytes(data)
        return sa.load(path, define=define)


def from_a_file(rng, tables):
    if "networks" in tables:
        return saved_and_loaded(rng, tables)
    text = as_toml(tables).replace("\n", rng.choice(["\n", "\r\n"]))
    if "define" in tables and chance(rng, 40):
        first, value = next(iter(tables["define"].items()))
        return _loaded(as_toml(_changed(tables, "define", first, -3)).encode(), {first: value})
    return _loaded(text.encode(rng.choice(["utf-8", "utf-8-sig"])))


def saved_and_loaded(rng, tables):
    formulation = directly(rng, tables)
    return _loaded(formulation.to_toml().encode()) if chance(rng, 70) else pickle.loads(pickle.dumps(formulation))


def _changed(tables, table, key, entry):
    return tables | {table: tables.get(table, {}) | {key: entry}}


def _earlier(rng, tables):
    """Other tables, and the function that turns their formulation into that of `tables`."""
    state, entry = next(iter(tables["state"].items()))
    dynamics = "step" if "step" in tables else "flow"
    flags = {key: flag for key, flag in entry.items() if key not in ("low", "high")} if isinstance(entry, dict) else {}
    choices = [("state", state, flags | {"range": [1, 2]})]
    choices += [("define", key, 1) for key in list(tables.get("define", ()))[:2] if "(" not in key]
    choices += [(dynamics, key, 0) for key in list(tables[dynamics])[:1]]
    choices += [("sensor", key, 0.3) for key in tables.get("sensor", ())]
    choices += [("reset", state, 0)] * ("reset" not in tables and dynamics == "step")
    table, key, other = rng.choice(choices)
    right = tables.get(table, {}).get(key)
    if table == "define" and chance(rng, 50):
        return _changed(tables, table, key, other), lambda earlier: earlier.define({key: right})
    return _changed(tables, table, key, other), lambda earlier: earlier.replace(**{table: {key: right}})


def by_replacing(rng, tables):
    other, corrected = _earlier(rng, tables)
    try:
        earlier = directly(rng, other)
    except sa.ModelError:
        return directly(rng, tables)
    return corrected(earlier)


class _NotForSympy(Exception):
    """sympy has no such thing, or would simplify a place away at which the expression is undefined."""


def in_sympy(rng, tables):
    """Symbols get assumptions, true or not, which sympy acts on. The product must refuse those that mislead it."""
    declared = [
        name
        for table in (*NAMED_TABLES[:4], "define")
        for name, entry in tables.get(table, {}).items()
        if _is_a_number(table, name, entry)
    ]
    doubtful = [{"nonnegative": True}, {"positive": True}, {"integer": True}, {"nonzero": True}, {"even": True}]
    symbols = {
        spelled(name): sp.Symbol(
            name, **(rng.choice(doubtful) if chance(rng, 12) else rng.choice([{"real": True}, {}]))
        )
        for name in declared
    }

    def convert(node):
        match node:
            case ast.Constant() if not isinstance(node.value, bool):
                return sp.Rational(int(node.number.p), int(node.number.q))
            case ast.Name(id=name) if name in symbols or name == "pi":
                return symbols.get(name, sp.pi)
            case ast.UnaryOp(op=ast.USub()):
                return -number(node.operand)
            case ast.UnaryOp(op=ast.Not()):
                return sp.Not(convert(node.operand))
            case ast.BinOp(op=ast.Add() | ast.Sub() | ast.Mult()):
                return OPERATORS[type(node.op)](number(node.left), number(node.right))
            case ast.BinOp(right=ast.Constant(value=k)) if k > 0 and (type(k) is int or type(node.op) is not ast.Pow):
                return OPERATORS[type(node.op)](number(node.left), number(node.right))
            case ast.Compare():
                terms = list(map(number, [node.left, *node.comparators]))
                return sp.And(*(RELATIONS[type(op)](*terms[k : k + 2]) for k, op in enumerate(node.ops)))
            case ast.BoolOp():
                return (sp.And if isinstance(node.op, ast.And) else sp.Or)(*map(convert, node.values))
            case ast.IfExp():
                return sp.Piecewise((number(node.body), convert(node.test)), (number(node.orelse), True))
            case ast.Call(func=ast.Name(id=name)) if name in FUNCTIONS:
                return FUNCTIONS[name](*map(number, node.args))
        raise _NotForSympy

    def number(node):
        return value if isinstance(value := convert(node), sp.Expr) else sp.Piecewise((1, value), (0, True))

    def entry(value):
        try:
            return convert(parse(value)) if isinstance(value, str) else value
        except (_NotForSympy, TypeError, ValueError):  # sympy raises these on what it cannot compare.
            return value

    def written(tables):
        result = dict(tables)
        for table in tables.keys() & NAMED_TABLES:
            result[table] = {symbols.get(spelled(key), key): entry(value) for key, value in tables[table].items()}
        if "task" in tables:
            result["task"] = {key: entry(value) for key, value in tables["task"].items()}
        if "actions" in tables:
            result["actions"] = {name: {k: entry(v) for k, v in law.items()} for name, law in tables["actions"].items()}
        if "claims" in tables:
            result["claims"] = [claim | {"show": entry(claim["show"])} for claim in tables["claims"]]
        return result

    tables = tables | {"define": tables.get("define", {})}
    symbols = {name: x for name, x in symbols.items() if not _may_be_undefined(tables["define"], name)}
    other, corrected = _earlier(rng, tables) if chance(rng, 40) else (tables, lambda formulation: formulation)
    return corrected(directly(rng, written(other)))


def _is_a_number(table, name, entry):
    if table == "define":
        return "(" not in name and not isinstance(entry, list)
    return not (isinstance(entry, dict) and entry.keys() & {"shape", "low"})


def _may_be_undefined(definitions, name):
    """Then sympy must not see the name, which it would take for a number, and drop from 0 * name."""
    texts = [text for key, text in definitions.items() if spelled(key) == name and isinstance(text, str)]
    return any(isinstance(node, ast.Name) for text in texts for node in ast.walk(parse(text)))


ROUTES = {route.__name__: route for route in (directly, from_a_file, saved_and_loaded, by_replacing, in_sympy)}
