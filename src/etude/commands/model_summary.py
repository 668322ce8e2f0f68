"""What `--dry-run` says of a model before its weights are downloaded: its path, thoughts and calls."""

from etude.core.calls import ToolCall
from etude.core.policy import Reply
from etude.engine.forward.model_checks import check_modules
from etude.engine.kernels.attention.layout import Unsupported
from etude.engine.model.loading import empty_model, load_chat, load_config
from etude.engine.settings import HardwareSettings, ModelSettings
from etude.engine.text.template import SAMPLE_TOOLS

_ASKED = ({"role": "user", "content": "QUESTION"},)


def summary_of(settings: ModelSettings, hardware: HardwareSettings) -> dict[str, str | None]:
    """`reason` is why it cannot take the tree path. `thought` is None without marks for one."""
    model, chat = empty_model(load_config(settings), settings), load_chat(settings)
    path, reason = "tree", None
    if hardware.path in ("stock", "plain"):
        path, reason = hardware.path, f"hardware.path is {hardware.path}"
    else:
        try:
            check_modules(model)
        except Unsupported as error:
            path, reason = "stock", str(error)
    turn, call = chat.renderer.turn, ToolCall("sample_tool", {"key_a": "VALUE"})
    _, written = chat.exchange(_ASKED, SAMPLE_TOOLS, Reply("", tool_calls=(call,)))
    return {
        "class": type(model).__name__,
        "path": path,
        "reason": reason,
        "thought": f"{turn.opening}THOUGHT{turn.closing}" if turn.thinks else None,
        "call": chat.decode(written),
        "calls_from": "Etude's template" if chat.renderer.supplies_calls else "its own template",
    }
