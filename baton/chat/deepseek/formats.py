"""How each generation's prompt differs."""

from baton.chat.conversation import THINK_CLOSE, THINK_OPEN, Function, Message
from baton.chat.deepseek import wording
from baton.chat.deepseek.base import DeepSeekFormat
from baton.chat.deepseek.dsml import dsml_format
from baton.chat.format_options import Thinking
from baton.errors import RequestError

_V41_EFFORTS = {"minimal": 50, "low": 50, "medium": 75, "high": 75, "xhigh": 75, "max": 100}
_V4_EFFORTS = {
    **dict.fromkeys(("minimal", "low", "medium"), ""),
    **dict.fromkeys(("high", "xhigh"), wording.V4_HIGH_EFFORT),
    "max": wording.V4_MAX_EFFORT,
}


class V41Format(DeepSeekFormat):
    dsml = dsml_format("calls", space=" ")
    system_header = "<｜System｜>"
    questions = ("user", "system")

    def _effort_text(self, thinking: Thinking) -> str:
        budget = _V41_EFFORTS.get("high" if thinking.effort is None else str(thinking.effort), thinking.effort)
        if type(budget) is not int or not 1 <= budget <= 100:
            problem = f"must be none, {', '.join(_V41_EFFORTS)}, or an integer from 1 to 100"
            raise RequestError(thinking.effort_field, problem)
        return wording.V41_EFFORT.format(budget)


class V4Format(DeepSeekFormat):
    dsml = dsml_format("tool_calls")
    developer_turns = True

    def _effort_text(self, thinking: Thinking) -> str:
        name = "low" if thinking.effort is None else str(thinking.effort)
        if name not in _V4_EFFORTS:
            raise RequestError(thinking.effort_field, f"must be one of none, {', '.join(_V4_EFFORTS)}")
        return _V4_EFFORTS[name]


class V32Format(DeepSeekFormat):
    """Tool results are no user turn here: they follow the call, and the reply goes on after them."""

    dsml = dsml_format("function_calls")
    tools_keep_reasoning = False

    def _effort_text(self, thinking: Thinking) -> str:
        return ""  # it has no levels of effort

    def _check(self, message: Message, field: str) -> None:
        if message.task or message.role == "latest_reminder":
            name = "task" if message.task else "role"
            raise RequestError(f"{field}.{name}", "this model's chat format does not support it")

    def _share_a_turn(self, first: Message, second: Message) -> bool:
        return first.role == second.role and super()._share_a_turn(first, second)

    def _user_turn(self, run: list[Message]) -> str:
        if run[0].role == "user":
            return super()._user_turn(run)
        results = "".join(f"<result>{message.content}</result>\n" for message in run)
        return f"\n\n<function_results>\n{results}</function_results>"

    def _reply_header(self, previous: Message, thinks: bool) -> str:
        if previous.role == "tool":
            return "\n\n" + (THINK_OPEN if thinks else THINK_CLOSE)
        return super()._reply_header(previous, thinks)

    def _tools_text(self, functions: list[Function]) -> str:
        return wording.v32_tools(self.dsml, functions)
