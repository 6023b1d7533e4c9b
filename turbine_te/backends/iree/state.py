"""The functions that reset, save and restore a module's state."""

from collections.abc import Sequence

from turbine_te.backends.iree.host_code import VIEW, HostCode, Value, parameters, typed, types
from turbine_te.backends.iree.syntax import quote, reference
from turbine_te.runtime.manifest import MANIFEST_KEY, RESET_FUNCTION, RESTORE_FUNCTION, SAVE_FUNCTION, Manifest

INITIAL = "$initial"  # ends the name of the global that holds a state tensor's first value


def state_functions(state: Sequence[Value], manifest: Manifest) -> str:
    """`state` has the names and types of the mutable globals."""
    reset, save, restore = HostCode(), HostCode(), HostCode()
    saved, given = [], [Value(f"%state{number}", VIEW) for number in range(len(state))]
    for (name, kind), view in zip(state, given, strict=True):
        first = reset.define(f"util.global.load {reference(name + INITIAL)} : {kind}", kind)
        saved.append(save.export(save.define(f"util.global.load {reference(name)} : {kind}", kind), VIEW))
        earlier = restore.define(f"hal.tensor.import {typed([view])} -> {kind}", kind)
        for body, value in ((reset, first), (restore, earlier)):
            body.emit(f"util.global.store {value.name}, {reference(name)} : {kind}")
    reflection = f"iree.reflection = {{{quote(MANIFEST_KEY)} = {quote(manifest.to_json())}}}"
    text = f"""
util.initializer {{
  {reset}
  util.return
}}
util.func public {reference(RESET_FUNCTION)}() attributes {{iree.abi.stub, {reflection}}} {{
  {reset}
  util.return
}}"""
    if state:
        text += f"""
util.func public {reference(SAVE_FUNCTION)}() -> ({types(saved)}) attributes {{iree.abi.stub}} {{
  {save}
  util.return {typed(saved)}
}}
util.func public {reference(RESTORE_FUNCTION)}({parameters(given)}) attributes {{iree.abi.stub}} {{
  {restore}
  util.return
}}"""
    return text
