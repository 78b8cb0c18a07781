"""What the prompts say about tools and effort. The models were trained on exactly these words."""

from baton.chat.calls.formats import CallFormat
from baton.chat.conversation import Function
from baton.chat.deepseek.dsml import write_json

V41_EFFORT = "Reasoning Effort: {} (range 1-100, the higher the value, the more thorough the reasoning)\n\n"

V4_HIGH_EFFORT = """Reasoning Effort: Absolute maximum with no shortcuts permitted.
You MUST be very thorough in your thinking and comprehensively decompose the problem to resolve the root cause, \
rigorously stress-testing your logic against all potential paths, edge cases, and adversarial scenarios.
Explicitly write out your entire deliberation process, documenting every intermediate step, considered alternative, \
and rejected hypothesis to ensure absolutely no assumption is left unchecked.

"""

V4_MAX_EFFORT = """Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.
You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: exhaustively decompose the \
problem into its most fundamental components, trace every causal chain to its root, and resolve the underlying cause \
rather than any surface symptom.
Do not stop reasoning until you have independently verified the solution from multiple angles and are certain that no \
assumption remains unchecked and no error remains undiscovered.

"""


def v4_tools(dsml: CallFormat, functions: list[Function]) -> str:
    return f"""## Tools

You have access to a set of tools to help answer the user's question. \
You can invoke tools by writing a "{dsml.opening[0]}" block like the following:

{_example(dsml, "TOOL")}

String parameters should be specified as is and set `string="true"`. \
For all other types (numbers, booleans, arrays, objects), pass the value in JSON format and set `string="false"`.

If thinking_mode is enabled (triggered by <think>), \
you MUST output your complete reasoning inside <think>...</think> BEFORE any tool calls or final response.

Otherwise, output directly after </think> with tool calls or final response.

### Available Tool Schemas

{_schemas(functions)}

You MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.
"""


def v32_tools(dsml: CallFormat, functions: list[Function]) -> str:
    return f"""## Tools

You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "{dsml.opening[0]}" block like the following as part of your reply to the user:
{_example(dsml, "FUNCTION")}

String and scalar parameters should be specified as is without any escaping or quotes, \
while lists and objects should use JSON format. The "string" attribute should be set to "true" for string type \
parameters and "false" for other types (numbers, booleans, arrays, objects).

If the thinking_mode is enabled, then after function results you should strongly consider outputting a thinking block. \
Here is an example:

{dsml.opening[0]}
...
{dsml.closing[0]}

<function_results>
...
</function_results>

<think>...thinking about results</think>

Here are the functions available in JSONSchema format:
<functions>
{_schemas(functions)}
</functions>
"""


def _example(dsml: CallFormat, noun: str) -> str:
    tags = dsml.elements
    return f"""{dsml.opening[0]}
{tags.call_tag(f"${noun}_NAME")}
{tags.parameter[0]} name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE{tags.parameter_end[0]}
...
{tags.call_end[0]}
{tags.call_tag(f"${noun}_NAME2")}
...
{tags.call_end[0]}
{dsml.closing[0]}"""


def _schemas(functions: list[Function]) -> str:
    return "\n".join(map(write_json, functions))
