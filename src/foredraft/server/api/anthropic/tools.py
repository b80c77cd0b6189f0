"""The tools that the model is told of: the request's, as the conversation has since loaded, added and removed them."""

from foredraft.chat.tools import Function, Toolbox, as_json
from foredraft.server.api import tasks
from foredraft.server.api.anthropic import schema
from foredraft.server.errors import ApiError
from foredraft.tasks.toolboxes import declared_function

_HOSTED_SEARCH = "tool_search_tool"  # it is left out, and every tool is listed in its place
_MODES = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}


def toolbox(body: schema.CountRequest) -> Toolbox | None:
    choice = body.tool_choice
    is_named = choice.type == "tool"
    parallel = not (is_named or choice.disable_parallel_tool_use)
    functions = list(map(_function, _offered(body)))
    return tasks.toolbox(functions, _MODES[choice.type], {choice.name} if is_named else None, parallel=parallel)


def _offered(body: schema.CountRequest) -> list[schema.OwnTool]:
    for index, tool in enumerate(body.tools):
        if isinstance(tool, schema.BuiltInTool) and not tool.type.startswith(_HOSTED_SEARCH):
            raise ApiError(f"{tool.type} is one of Anthropic's own tools, and this server has none", f"tools[{index}]")
    own = [tool for tool in body.tools if isinstance(tool, schema.OwnTool)]
    tools = {tool.name: tool for tool in own}
    if len(tools) < len(own):
        raise ApiError("two tools have the same name", "tools")
    lists_all = len(own) < len(body.tools)
    names = {tool.name for tool in own if lists_all or not tool.defer_loading} | {body.tool_choice.name}
    for block in (block for message in body.messages if isinstance(message.content, list) for block in message.content):
        match block:
            case schema.ToolResultBlock(content=list(found)):
                names |= {each.tool_name for each in found if isinstance(each, schema.ToolReferenceBlock)}
            case schema.ToolChangeBlock(type="tool_addition", tool=schema.ToolInFull(definition=definition)):
                tools[definition.name] = definition
                names.add(definition.name)
            case schema.ToolChangeBlock(type="tool_addition", tool=schema.ToolByName(name=name)):
                names.add(name)
            case schema.ToolChangeBlock(tool=schema.ToolByName(name=name)):
                names.discard(name)
    return [tool for name, tool in tools.items() if name in names]


def _function(tool: schema.OwnTool) -> Function:
    description = tool.description
    if tool.input_examples:
        description = "\n".join([description or "", "Examples of its input:", *map(as_json, tool.input_examples)])
    return declared_function(tool.name, description, tool.input_schema, tool.strict)
