"""The requests of EleutherAI's lm-eval, read as it reads them. `tools/lm_eval/run` runs the client itself."""


def post(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def test_generation_and_log_likelihood(reciter):
    def encode(text):
        return post(reciter, "/tokenize", prompt=text)["tokens"]

    def choices(path, **body):
        return post(reciter, path, model=reciter.model, temperature=0, seed=1234, **body)["choices"]

    until = {"max_tokens": 5, "stop": ["<b>", "\n\n", "</s>"]}
    generated = choices("/v1/completions", prompt=[encode("<2>"), encode("<3>")], **until)
    assert [(choice["index"], choice["text"]) for choice in generated] == [(0, "Roses are "), (1, "abcdefabcd")]
    for note in ({}, {"type": "text"}):  # older releases add it
        (chat,) = choices("/v1/chat/completions", messages=[{"role": "user", "content": "Hi"} | note], **until)
        assert chat["message"]["content"] == "Roses are "

    prompts, found = [encode("<s><2>Roses are "), encode("<s><2>are ")], []
    scored = choices("/v1/completions", prompt=prompts, max_tokens=1, logprobs=1, echo=True)
    for prompt, choice in zip(prompts, scored, strict=True):
        own, best = (choice["logprobs"][column][2:-1] for column in ("token_logprobs", "top_logprobs"))
        assert len(own) == len(prompt) - 2
        found.append((sum(own) > -0.01, own == [max(row.values()) for row in best]))
    assert found == [(True, True), (False, False)]  # whether the continuation is likely, and whether it is greedy
