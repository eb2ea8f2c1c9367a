"""The grammar of a call's arguments, from the tool's schema. llguidance does JSON; other notations are done here."""

import json
import re
from collections.abc import Mapping
from typing import Any

from specgui.shapes import Json
from specgui.text.lark import Lark
from specgui.text.syntax import Bare, Tagged, branches_of, resolved, values_of

Schema = Mapping[str, Any]

# Keywords that llguidance enforces in JSON, and that text between markers cannot be held to.
JSON_ONLY = frozenset(
    "allOf oneOf format pattern minLength maxLength minProperties maxProperties patternProperties prefixItems".split()
)
COMBINING = frozenset({"allOf", "anyOf", "oneOf", "$ref"})
SHARED = ("$defs", "definitions", "x-guidance")  # go with any part of a schema that is compiled alone
OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
ANY_KIND = [{"type": kind} for kind in ("string", "number", "boolean", "null", "array", "object")]


class Arguments:
    def __init__(self, lark: Lark, schema: Json) -> None:
        self.unenforced: set[str] = set()
        self._lark, self._root = lark, schema
        self._bare_rules: dict[str, str] = {}

    def rule(self, notation: Tagged | Bare | None) -> str:
        if isinstance(notation, Tagged):
            return self._tagged(notation)
        return self._bare_object(self._root, notation) if notation else self._lark.json(self._root)

    def _tagged(self, notation: Tagged) -> str:
        lark, (members, others) = self._lark, self._members(self._root)
        before, after = lark.literal(notation.before_key), lark.literal(notation.after_key)
        parts = [
            f"({lark.literal(notation.before_key + key + notation.after_key)} {self._tagged_value(schema, notation)})"
            + ("" if is_required else "?")
            for key, schema, is_required in members
        ]
        if others is not None and not members:
            self.unenforced |= {"additionalProperties"} if others else set()
            parts.append(f"({before} KEY {after} {self._tagged_value({}, notation)})*")
        return " ".join(parts)

    def _tagged_value(self, schema: Any, notation: Tagged) -> str:
        lark, end, choices = self._lark, f"\n{notation.after_value}\n", list[str]()
        branches = self._branches(schema)
        for branch in branches:
            if (listed := values_of(branch)) is not None:
                texts = (value if isinstance(value, str) else json.dumps(value) for value in listed)
                choices += [lark.literal(text + end) for text in texts]
            elif branch.get("type", "string") == "string":  # which can be any text, so the other branches add nothing
                self.unenforced |= branch.keys() & JSON_ONLY
                self.unenforced |= (
                    {"anyOf"} if any(b.get("type") not in (None, "string", "null") for b in branches) else set()
                )
                self.unenforced |= branch.keys() & {"anyOf", "properties", "items", "$ref"}
                return lark.rule(f'{lark.until(notation.after_value)} "\\n"')
            else:
                words = {"boolean": ' | "True" | "False"', "null": ' | "None"'}.get(branch["type"], "")
                choices.append(f"({self._as_json(branch)}{words}) {lark.literal(end)}")
        return lark.rule(" | ".join(choices))

    def _bare_value(self, schema: Any, notation: Bare) -> str:
        if (key := json.dumps(resolved(schema, self._root))) in self._bare_rules:
            self._branches(schema)
            return self._bare_rules[key]
        name = self._bare_rules[key] = self._lark.reserve()
        choices = [choice for branch in self._branches(schema) for choice in self._bare_choices(branch, notation)]
        return self._lark.fill(name, " | ".join(choices))

    def _bare_choices(self, branch: Schema, notation: Bare) -> list[str]:
        lark, kind = self._lark, branch.get("type")
        if (listed := values_of(branch)) is not None:
            return [self._bare_literal(value, notation) for value in listed]
        if kind is None:
            self.unenforced |= branch.keys() & COMBINING
            plain = {key: value for key, value in branch.items() if key not in COMBINING}
            return [choice for each in ANY_KIND for choice in self._bare_choices(plain | each, notation)]
        if kind == "object":
            return [self._bare_object(branch, notation)]
        if kind not in ("string", "array"):
            return [self._as_json(branch)]
        self.unenforced |= branch.keys() & JSON_ONLY
        if kind == "string":
            return [f"{lark.spelled(notation.quote)} {lark.until(notation.quote)}"]
        item, least, most = (
            self._bare_value(branch.get("items"), notation),
            branch.get("minItems"),
            branch.get("maxItems"),
        )
        repeats = f"{{{max(0, int(least or 0) - 1)},{int(most) - 1 if most else ''}}}"
        items = item if most == 1 else f'{item} ("," {item}){repeats}'
        return ['"[" "]"' if most == 0 else f'"[" ({items}){"" if least else "?"} "]"']

    def _bare_object(self, schema: Schema, notation: Bare) -> str:
        lark, (members, others) = self._lark, self._members(schema)
        if others is not None and not members:
            member = f'KEY ":" {self._bare_value(others, notation)}'
            return f'"{{" ({member} ("," {member})*)? "}}"'
        # Going backwards: the members from here on, when none has come before them, and when one has.
        first = later = lark.rule('"}"')
        for key, inner, is_required in sorted(members, key=lambda member: member[0].lower(), reverse=True):
            member = f'{self._bare_key(key, notation)} ":" {self._bare_value(inner, notation)} {later}'
            first = lark.rule(member if is_required else f"{member} | {first}")
            later = lark.rule(f'"," {member}' if is_required else f'"," {member} | {later}')
        return f'"{{" {first}'

    def _bare_key(self, key: str, notation: Bare) -> str:
        return self._lark.literal(key) if re.fullmatch(r"[^][{},:]+", key) else self._bare_literal(key, notation)

    def _bare_literal(self, value: Any, notation: Bare) -> str:
        if isinstance(value, str):
            quote = self._lark.spelled(notation.quote)
            return f"{quote} {self._lark.literal(value)} {quote}"
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(self._bare_literal(item, notation) for item in value) + ' "]"'
        if isinstance(value, dict):
            pairs = (f'{self._bare_key(k, notation)} ":" {self._bare_literal(v, notation)}' for k, v in value.items())
            return '"{" ' + ' "," '.join(pairs) + ' "}"'
        return self._lark.literal(json.dumps(value))

    def _members(self, schema: Schema) -> tuple[list[tuple[str, Any, bool]], Any]:
        """Each key with its schema, and whether it is required. Then the schema of any others, if they may come."""
        self.unenforced |= schema.keys() & (JSON_ONLY | {"anyOf", "$ref"})
        required, others = schema.get("required", []), schema.get("additionalProperties", True)
        listed = {key: inner for key, inner in schema.get("properties", {}).items() if inner is not False}
        listed |= {key: others for key in required if key not in listed}
        members = [(key, inner, key in required) for key, inner in listed.items()]
        return members, None if others is False else {} if others is True else others

    def _branches(self, schema: Any) -> list[Schema]:
        """Notes the keywords that stand beside a reference or a list of alternatives, since those are passed over."""
        for each in (schema, resolved(schema, self._root)):
            if isinstance(each, Mapping) and each.keys() & {"$ref", "anyOf", "oneOf"}:
                self.unenforced |= each.keys() & (JSON_ONLY | {"properties", "required", "items", "minimum", "maximum"})
        return branches_of(schema, self._root)

    def _as_json(self, branch: Schema) -> str:
        if OTHER_REFERENCE.search(json.dumps(branch)):
            self.unenforced.add("$ref")
            branch = {"type": branch["type"]}
        return self._lark.json({**branch, **{key: self._root[key] for key in SHARED if key in self._root}})
