"""A tiny model in one chat format, to ask which replies a request's guide allows."""

from foredraft.server.api.openai import schema, translation
from foredraft.server.settings import ServerConfig
from foredraft.tasks.preparation import Preparer
from tests.support import scripted, tiny
from tests.support.engines import engine_with, loaded_target

HI = [{"role": "user", "content": "Hi"}]


class Model:
    def __init__(self, folder, sample):
        scripts = {"<2>": ["analysis", "final", "assistant", "thought", '{"', "\n\n", ">\n", "},"]}
        self.engine = engine_with(loaded_target(scripted.save(folder, sample.template, scripts, sample.controls)))
        self.prepare = Preparer(self.engine)

    def guide(self, **fields):
        body = schema.ChatRequest.model_validate({"messages": HI} | fields)
        return self.prepare(translation.chat_task(body, ServerConfig())).submissions[0][3].guide

    def tokens(self, text):
        return self.engine.tokenizer.encode(text, templated=True)

    def takes(self, text, **fields):
        """Whether each token is allowed in its turn, and then the end."""
        guide = self.guide(**fields)
        for token in [*self.tokens(text), tiny.END]:
            if (allowed := guide.allowed()) is not None and not allowed[token]:
                return False
            guide.advance(token)
        return guide.error is None
