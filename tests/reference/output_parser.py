"""The output parser, slowly: the same states, run over the whole text with ordinary regular expressions.

JSON arguments come out as the core gives them. Other notations are left as written, as their tests know the values.
"""

import regex

from tests.support.output import Turn

# A string is one step, even if it is never closed, so that no rule applies within it.
_JSON_STEP = regex.compile(r'"(?:[^"\\]|\\.?)*(?P<closed>")?|.', regex.DOTALL)
_PYTHON_STEP = regex.compile(r"""('{3}|"{3}|'|")(?:(?!\1)(?:[^\\]|\\.?))*\1?|.""", regex.DOTALL)


def parse(states, start, text, tool_names):
    turn, state, at, depth = Turn(), states[start], 0, 0
    while at < len(text):
        rule, found = _first_match(state.rules, text, at)
        if found and (rule.action != "declared_call" or found["name"] in tool_names):
            groups = found.groupdict()
            state, at = states[rule.next], found.start("ahead") if "ahead" in groups else found.end()
            if rule.action in ("call", "declared_call"):
                _end_call(turn)
                turn.add("call", groups["name"], groups.get("id"))
                turn.add("arguments", groups.get("arguments", ""))
                turn.is_cut_short, depth = True, int(state.sink == "literal")
            if rule.action == "end_call" or "arguments" in groups:
                _end_call(turn)
        elif state.sink == "nothing":
            state = states[state.then]
        elif state.sink in ("json", "literal"):
            at, depth, has_ended = _step_in_value(turn, state.sink, text, at, depth)
            if has_ended:
                _end_call(turn)
                state = states[state.then]
        elif state.sink == "stray" and not found and _first_match(state.rules, text, at, partial=True)[1]:
            break
        else:
            turn.add(state.sink if state.sink in ("content", "reasoning") else "arguments", text[at])
            at += 1
    return turn


def _first_match(rules, text, at, partial=False):
    for rule in rules:
        if found := regex.match(rule.pattern.replace(r"\z", r"\Z"), text, pos=at, partial=partial):
            return rule, found
    return None, None


def _step_in_value(turn, sink, text, at, depth):
    step = (_JSON_STEP if sink == "json" else _PYTHON_STEP).match(text, at)
    opens, closes = ("{[", "}]") if sink == "json" else ("{[(", "}])")
    if step[0] in closes and depth == 0:
        return at, 0, True
    depth += (step[0] in opens) - (step[0] in closes)
    if turn.calls[-1][1] or not step[0].isspace():
        turn.add("arguments", step[0])
    return step.end(), depth, depth == 0 and (step[0] in closes or bool(step.groupdict().get("closed")))


def _end_call(turn):
    if turn.is_cut_short and not turn.calls[-1][1]:
        turn.add("arguments", "{}")
    turn.is_cut_short = False
