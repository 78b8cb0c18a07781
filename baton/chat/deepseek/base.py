"""What the generations' prompts have in common."""

from abc import ABC, abstractmethod

from baton.chat.calls.formats import CallFormat
from baton.chat.conversation import THINK_CLOSE, THINK_OPEN, Conversation, Function, Message, ReplyForm, Speaker
from baton.chat.deepseek.dsml import DSML, write_calls
from baton.chat.deepseek.wording import v4_tools
from baton.chat.format_options import Thinking, log_unused_options, read_thinking
from baton.chat.history import fold_system_messages, keep_results_with_calls
from baton.chat.prompt_encoder import PromptEncoder
from baton.chat.vocabulary import Vocabulary
from baton.errors import RequestError

_BOS, _EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
_USER, _ASSISTANT, _REMINDER = "<｜User｜>", "<｜Assistant｜>", "<｜latest_reminder｜>"
_TASKS = ("action", "query", "authority", "domain", "title", "read_url")


class DeepSeekFormat(ABC):
    """The defaults are V4's, since the other two each depart from it in their own way."""

    markers = (THINK_OPEN, THINK_CLOSE, DSML)
    part_separator = "\n\n"
    dsml: CallFormat
    system_header = ""  # without one, only the start of the prompt can hold system text
    questions: tuple[Speaker, ...] = ("user", "developer")  # reasoning before the last of these is dropped
    tools_keep_reasoning = True
    developer_turns = False  # whether a developer message with tools is a turn, and not system text

    def __init__(self, vocabulary: Vocabulary) -> None:
        # The role tokens are not flagged as special, so every added token is a control.
        self.encoder = PromptEncoder(vocabulary, {added.content for added in vocabulary.added.values()})

    def render(self, conversation: Conversation, limit: int | None = None) -> str:
        for index, message in enumerate(conversation.messages):
            self._check(message, f"messages[{index}]")
        log_unused_options(conversation, ())
        thinking = read_thinking(conversation)
        is_thinking, effort_text = thinking.enabled is not False, self._effort_text(thinking)
        conversation = conversation.normalized(may_think=True).shielded(self.encoder, limit)
        prefill = conversation.messages.pop() if conversation.continue_final_message else None
        messages = self._turns(conversation, effort_text if is_thinking else "")
        questions = (index for index, message in enumerate(messages) if message.role in self.questions)
        reasoning_from = 0 if self.tools_keep_reasoning and conversation.functions else max(questions, default=0)
        parts = [_BOS]
        for index, message in enumerate(messages):
            if message.role == "assistant":
                previous = messages[index - 1] if index else message
                thinks = is_thinking and index >= reasoning_from
                parts.append(self._reply_header(previous, thinks))
                if thinks and not previous.task:
                    parts += [message.reasoning_content, THINK_CLOSE]
            parts.append(self._body(message))
        if prefill:
            thinks = is_thinking and bool(prefill.reasoning_content) and not messages[-1].task
            closing = THINK_CLOSE if prefill.content else ""
            parts += [self._reply_header(messages[-1], thinks), prefill.reasoning_content + closing if thinks else ""]
            parts.append(prefill.content)
        elif conversation.add_generation_prompt:
            parts.append(self._reply_header(messages[-1], is_thinking))
        return "".join(parts)

    def reply_form(self, conversation: Conversation, rendered: str) -> ReplyForm:
        functions = conversation.functions
        reasoning = conversation.continued_reasoning(rendered, may_think=True)
        reasoning = reasoning or ("open" if rendered.endswith(THINK_OPEN) else "none")
        return ReplyForm(reasoning, self.dsml if functions else None, functions)

    @abstractmethod
    def _effort_text(self, thinking: Thinking) -> str:
        """What opens the prompt in thinking mode. Raises RequestError for an effort that the model lacks."""

    def _check(self, message: Message, field: str) -> None:
        if message.task and message.task not in _TASKS:
            raise RequestError(f"{field}.task", f"must be one of {', '.join(_TASKS)}")

    def _turns(self, shielded: Conversation, effort_text: str) -> list[Message]:
        for message in shielded.messages:
            if message.role == "developer" and not (self.developer_turns and message.tools):
                message.role = "system"
        messages = keep_results_with_calls(shielded.messages)
        if not self.system_header:
            messages = fold_system_messages(messages, keep_first=True)
        runs: list[list[Message]] = []
        for message in messages:
            if runs and self._share_a_turn(runs[-1][-1], message):
                runs[-1].append(message)
            else:
                runs.append([message])
        turns: list[Message] = []
        for run in runs:
            if run[0].role in ("user", "tool"):
                _put_results_in_call_order(run, turns[-1] if turns else run[0])
                # A turn of results alone keeps the role `tool`, since it asks no new question.
                role: Speaker = "user" if any(message.role == "user" for message in run) else "tool"
                turns.append(Message(role, self._user_turn(run), task=run[-1].task))
            else:
                turns.append(run[0])
        if (effort_text or shielded.tools) and turns[0].role != "system":
            turns.insert(0, Message("system", ""))
        turns[0].content = effort_text + turns[0].content
        turns[0].tools = shielded.tools + turns[0].tools
        return turns

    def _share_a_turn(self, first: Message, second: Message) -> bool:
        return {first.role, second.role} <= {"user", "tool"} and not first.task

    def _user_turn(self, run: list[Message]) -> str:
        blocks = (f"<tool_result>{each.content}</tool_result>" if each.role == "tool" else each.content for each in run)
        return _USER + "\n\n".join(blocks)

    def _reply_header(self, previous: Message, thinks: bool) -> str:
        header = _ASSISTANT + (THINK_OPEN if thinks else THINK_CLOSE)
        if not previous.task:
            return header
        return f"{header if previous.task == 'action' else ''}<｜{previous.task}｜>"

    def _tools_text(self, functions: list[Function]) -> str:
        return v4_tools(self.dsml, functions)

    def _body(self, message: Message) -> str:
        match message.role:
            case "system" | "developer":
                tools = f"\n\n{self._tools_text(message.tools)}" if message.tools else ""
                return (self.system_header if message.role == "system" else _USER) + message.content + tools
            case "assistant":
                calls = f"\n\n{write_calls(self.dsml, message.tool_calls)}" if message.tool_calls else ""
                return message.content + calls + _EOS
            case "latest_reminder":
                return _REMINDER + message.content
            case "user" | "tool":
                return message.content


def _put_results_in_call_order(run: list[Message], caller: Message) -> None:
    rank = {call.id: index for index, call in enumerate(caller.tool_calls)}
    results = (message for message in run if message.role == "tool")
    in_order = iter(sorted(results, key=lambda result: rank.get(result.tool_call_id, 0)))
    run[:] = [next(in_order) if message.role == "tool" else message for message in run]
