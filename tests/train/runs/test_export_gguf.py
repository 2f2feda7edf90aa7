"""A run as a GGUF file: the same model, the same prompts, and calls that clients can use."""

import json
from importlib.resources import files

import gguf
import openai
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
from transformers import LlamaTokenizer, PreTrainedTokenizerFast
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

import job_files
import servers
from guessgym import DataWarning
from guessgym.calls import tool_call, tool_result
from guessgym_train import Agent, TrainConfig, train
from guessgym_train.models.codec import ChatCodec
from guessgym_train.models.loading import add_adapter, load_for_inference, load_model
from guessgym_train.runs.card import Card
from guessgym_train.runs.export import ollama
from guessgym_train.runs.export.built_in import BuiltIn
from guessgym_train.runs.export.gguf_file import export_gguf
from guessgym_train.runs.folder import RunFolder
from guessgym_train.runs.prompts import TEXT_SLOT, filled
from samples import ROOT, beer_rows, write_jsonl
from tiny import make_tiny_model, tiny_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::guessgym.DataWarning")]

OLD_TEMPLATE = ROOT / "tests/released/1a617a3/job-finished/chat_template.jinja"
SYSTEM = {"role": "system", "content": 'Say """{{ hi }}""" to\u00a0Zoë 🙂.\n\tBe \\brief.'}
QUESTION = {"role": "user", "content": " How much is é?\n"}
ANSWER = {"role": "assistant", "content": "It is 4."}


def schema(name, /, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    function = {"name": name, "description": f"Tells <the> {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    schema("price", item={"type": "string"}, count={"type": "integer", "minimum": 1}),
    schema("basket", items={"type": "array", "items": {"type": "string"}}, extra={"default": None}),
]
GREET = schema("greet", name={"type": "string"})
NEW_TOOL = schema("wrap", colour={"type": "string", "enum": ["red", "é"]}, n={"type": "integer"})


def worked(*calls, content=""):
    made = [tool_call(1, number, *call) for number, call in enumerate(calls)]
    results = [tool_result(call, f'{{"n": {number}}}') for number, call in enumerate(made)]
    return [{"role": "assistant", "content": content, "tool_calls": made}, *results]


AWKWARD = ("price", {"item": 'a, b: "é" <&> \\u003c\n\\', "count": 2})
NESTED = ("basket", {"items": ["a", "b"], "extra": {"a": [1.5, None], "b": True}})
TALKS = [[QUESTION], [SYSTEM, QUESTION, ANSWER, QUESTION], [SYSTEM, ANSWER, QUESTION]]
WORK = [
    [QUESTION, *worked(AWKWARD)],
    [SYSTEM, QUESTION, *worked(NESTED, content="Hm."), *worked(("price", {})), ANSWER, QUESTION],
]


def tokenizer_with(template):
    """It has the template's marks as special tokens."""
    file = OLD_TEMPLATE if template == "old" else files("trl") / f"chat_templates/{template}.jinja"
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(tiny_tokenizer().backend_tokenizer.to_str()),
        bos_token="<pad>",
        pad_token="<pad>",
        eos_token="<end>",
        extra_special_tokens=["<|im_start|>", "<|im_end|>", "<|eot_id|>"],
        chat_template=file.read_text("utf-8"),
    )


def save_adapter(folder, family="llama", tokenizer=None, **config):
    """An adapter that changes its random base, whose norms and biases are random too."""
    tokenizer = tokenizer or tokenizer_with("smollm2")
    config |= {"vocab_size": len(tokenizer) + 3, "max_position_embeddings": 2048}
    model = make_tiny_model(family, **{"hidden_size": 128, "head_dim": 32} | config)
    for weight in model.parameters():
        weight.data.normal_(1 if weight.ndim == 1 else 0, 0.1)
    model.save_pretrained(folder / "base")
    adapted = add_adapter(load_model(str(folder / "base"), torch.float32), 4, 8, None, 0, None)
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(0, 0.1)
    adapted.save_pretrained(folder / "adapter")
    tokenizer.save_pretrained(folder / "adapter")
    return str(folder / "adapter")


@pytest.fixture(scope="module")
def ollama_client(tmp_path_factory):
    with (
        servers.ollama(tmp_path_factory.mktemp("ollama")) as client,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("OLLAMA_HOST", str(client.base_url))
        yield client


def post(client, path, **request):
    response = client.post(path, json=request)
    assert response.is_success, response.text
    return response.json()


def use_one_thread(client, model):
    """Threads that wait for each other are very slow while other tests keep the cores busy."""
    request = {"model": model, "from": model, "parameters": {"num_thread": 1}, "stream": False}
    post(client, "/api/create", **request)


def prompt_in_ollama(client, model, chat, tools):
    request = {"model": model, "messages": chat, "tools": tools, "_debug_render_only": True}
    return post(client, "/v1/chat/completions", **request)["_debug_info"]["rendered_template"]


# The weights and the tokenizer


def split_as(pattern, ignore_merges=False):
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<pad>", "<end>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT, *(row["description"] for row in beer_rows())], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<end>")


def sentencepiece():
    merges = [("o", "l"), ("▁", "o"), ("ol", "d"), ("▁", "old"), ("r", "e"), ("re", "d")]
    pieces = ["<unk>", "<s>", "<end>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁oldre"]
    pieces += map("".join, merges)
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    return LlamaTokenizer(vocab=vocabulary, merges=merges, eos_token="<end>")


TEXT = "<end>An old red goat's 12345 bottles (é),\n\n  and an old red goat's 12345."
BY_THREE_DIGITS = PRETOKENIZE_REGEX.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
LLAMA3_ROPE = {
    **{"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0},
    **{"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32},
}


@pytest.mark.parametrize(
    ("family", "tokenizer", "config", "quantize"),
    [
        ("llama", tiny_tokenizer, {"tie_word_embeddings": True, "attention_bias": True}, "q8_0"),
        ("llama", lambda: split_as(BY_THREE_DIGITS, True), {"rope_parameters": LLAMA3_ROPE}, "f16"),
        ("mistral", sentencepiece, {"sliding_window": 256}, "f16"),
        ("granite", tiny_tokenizer, {}, "f16"),
        ("granitemoehybrid", lambda: split_as(BY_THREE_DIGITS), {}, "f16"),
        ("qwen2", lambda: split_as(PRETOKENIZE_REGEX), {}, "f16"),
        ("qwen3", lambda: split_as(PRETOKENIZE_REGEX), {"head_dim": 64}, "f16"),
    ],
)
def test_ollama_computes_what_the_adapter_does(
    family, tokenizer, config, quantize, ollama_client, tmp_path, cli
):
    adapter = save_adapter(tmp_path, family, tokenizer(), **config)
    out = tmp_path / "my model.gguf"
    assert cli("export", adapter, out, "--quantize", quantize, "--ollama", "family")[0] == 0
    types = {each.name: each.tensor_type.name for each in gguf.GGUFReader(out).tensors}
    assert types["blk.0.attn_q.weight"] == quantize.upper()
    assert_served_alike(ollama_client, "family", adapter, 0.01 if quantize == "f16" else 0.1)


def test_activations_beyond_the_range_of_f16_are_served_rightly(ollama_client, tmp_path, cli):
    adapter = save_adapter(tmp_path, tokenizer=tiny_tokenizer())
    # This changes no result, but the feed-forward layers get numbers of over 100,000 inside.
    scales = {"up_proj": 2.0**15, "down_proj": 2.0**-15}
    for file in tmp_path.glob("*/*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        for name, tensor in tensors.items():
            for layer, scale in scales.items():
                if layer in name and "lora_A" not in name:
                    tensor *= scale
        save_file(tensors, file, {"format": "pt"})
    assert cli("export", adapter, tmp_path / "large.gguf", "--ollama", "large")[0] == 0
    assert_served_alike(ollama_client, "large", adapter, 0.02)


def assert_served_alike(ollama_client, name, adapter, tolerance):
    request = {"model": name, "prompt": TEXT, "raw": True, "stream": False, "keep_alive": 0}
    request |= {"logprobs": True, "top_logprobs": 5, "options": {"num_predict": 1, "num_thread": 1}}
    # Ollama holds back half of a character, so the reply is made to begin with a brace.
    reply = post(ollama_client, "/api/generate", format="json", **request)
    served = [each["logprob"] for each in reply["logprobs"][0]["top_logprobs"]]

    model, loaded = load_for_inference(adapter, torch.float32, merge=False)
    tokens = loaded.encode(TEXT, add_special_tokens=False)
    expected = model(torch.tensor([tokens])).logits[0, -1].log_softmax(0).topk(5).values
    assert reply["prompt_eval_count"] == len(tokens)
    assert served == pytest.approx(expected.tolist(), abs=tolerance)


@pytest.mark.parametrize(
    ("family", "config", "cause"),
    [
        ("gemma2", {}, "family gemma2"),
        ("granitemoehybrid", {"num_local_experts": 2, "num_experts_per_tok": 1}, "experts"),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0}}, "yarn"),
        ("llama", {"tokenizer": split_as(r"\w+|\W")}, "tokenizer"),
    ],
)
def test_another_kind_of_model_is_sent_to_the_converter(family, config, cause, tmp_path, cli):
    status, _, errors = cli("export", save_adapter(tmp_path, family, **config), tmp_path / "a.gguf")
    assert status == 2 and cause in errors and "convert_hf_to_gguf.py" in errors
    assert not list(tmp_path.glob("*a.*"))


# The prompts


@pytest.fixture(scope="module")
def any_gguf(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    export_gguf(save_adapter(folder), folder / "any.gguf", "f16")
    return folder / "any.gguf"


def served_in_ollama(client, file, codec, built_in):
    """Returns a function from a request to its prompt."""
    modelfile = file.with_name("other.Modelfile")
    modelfile.write_text(ollama.modelfile(file.name, ollama.go_template(codec, built_in), 8192, 9))
    ollama.create("prompts", modelfile)
    return lambda chat, tools: prompt_in_ollama(client, "prompts", chat, tools)


@pytest.mark.filterwarnings("error::guessgym.DataWarning")
@pytest.mark.parametrize("is_brief", [False, True])
@pytest.mark.parametrize("template", ["smollm2", "qwen2_5", "qwen3", "llama3_2", "old"])
def test_ollama_prompts_as_the_run_did(template, is_brief, ollama_client, any_gguf):
    options = {"enable_thinking": False, "date_string": "1 May 2020"}
    codec = ChatCodec(tokenizer_with(template), options)
    if is_brief:
        codec.list_tools_briefly()

    def trained(chat, tools):
        return codec.tokenizer.decode(codec.prompt(chat, tools))

    chats = TALKS + WORK
    if codec.tool_format.syntax.between is not None:
        chats.append([QUESTION, *worked(AWKWARD, ("price", {}), NESTED)])
    if template == "llama3_2":  # It drops a text that comes with a call.
        chats.remove(WORK[1])

    served = served_in_ollama(ollama_client, any_gguf, codec, BuiltIn(options, TOOLS, None, None))
    for chat in chats:
        assert served(chat, TOOLS) == served(chat, []) == trained(chat, TOOLS)
    if template in ("smollm2", "qwen2_5", "qwen3"):
        assert served([QUESTION], [NEW_TOOL, TOOLS[0]]) == trained([QUESTION], [NEW_TOOL, TOOLS[0]])

    built_in = BuiltIn(options, [], SYSTEM["content"], None)
    served = served_in_ollama(ollama_client, any_gguf, codec, built_in)
    assert served([QUESTION], []) == trained([SYSTEM, QUESTION], [])
    own = [{"role": "developer", "content": "Be kind."}, QUESTION]
    assert served(own, []) == trained(own, [])

    prompt = [SYSTEM, QUESTION, ANSWER, {"role": "user", "content": f"Text: {TEXT_SLOT}."}]
    served = served_in_ollama(ollama_client, any_gguf, codec, BuiltIn(options, TOOLS, None, prompt))
    sent = [QUESTION, ANSWER, {"role": "user", "content": "\n a é  b \n"}, *worked(AWKWARD)]
    assert served(sent, []) == trained([*filled(prompt, "a é  b"), *worked(AWKWARD)], TOOLS)


def test_a_template_that_is_no_table_is_warned_of():
    tokenizer = tokenizer_with("smollm2")
    tokenizer.chat_template = "{% for m in messages %}{{ loop.index }}. {{ m.content }}{% endfor %}"
    with pytest.warns(DataWarning, match="cannot be written exactly"):
        ollama.go_template(ChatCodec(tokenizer), BuiltIn({}, [], None, None))


@pytest.mark.parametrize("is_brief", [False, True])
@pytest.mark.parametrize("template", ["smollm2", "qwen2_5"])
def test_llama_server_prompts_as_the_run_did(template, is_brief, tmp_path):
    codec = ChatCodec(tokenizer_with(template))
    if is_brief:
        codec.list_tools_briefly()
    codec.prompt([QUESTION], TOOLS)
    adapter = save_adapter(tmp_path, tokenizer=codec.tokenizer)
    Card(tools=TOOLS, system=SYSTEM["content"]).write(tmp_path / "adapter")
    export_gguf(adapter, tmp_path / "a.gguf", "f16")
    with servers.llama_server(tmp_path / "a.gguf") as client:
        for chat in [*TALKS, *WORK, [QUESTION, *worked(AWKWARD, NESTED)]]:
            expected = codec.prompt(chat if chat[0] == SYSTEM else [SYSTEM, *chat], TOOLS)
            for tools in (TOOLS, []):
                prompt = post(client, "/apply-template", messages=chat, tools=tools)["prompt"]
                assert prompt == codec.tokenizer.decode(expected)
                assert post(client, "/tokenize", content=prompt)["tokens"] == list(expected)


# Calls


@pytest.fixture(scope="module")
def shop_run(tmp_path_factory):
    """A tiny model that has learned to ask for the price of each item named, and to add them."""
    folder = tmp_path_factory.mktemp("shop")
    tokenizer = tokenizer_with("smollm2")
    tokenizer.save_pretrained(folder / "model")
    model = make_tiny_model(hidden_size=96, initializer_range=0.1, vocab_size=len(tokenizer))
    model.save_pretrained(folder / "model")

    prices = {"a": 1, "b": 2}
    rows = []
    demos = []
    for word in ["old", "red", "gold", "tall", "neat", "worn"]:
        for items in ("a", "ab"):
            answer = sum(prices[item] for item in items)
            calls = [tool_call(1, n, "price", {"item": item}) for n, item in enumerate(items)]
            results = [json.dumps({"price": prices[item]}) for item in items]
            rows.append({"question": f"{word} {items}", "answer": answer})
            chat = [
                {"role": "user", "content": f"{word} {items}"},
                {"role": "assistant", "tool_calls": calls},
                *map(tool_result, calls, results),
                {"role": "assistant", "content": str(answer)},
            ]
            demos.append({"messages": chat})
    config = TrainConfig(
        model_name_or_path=str(folder / "model"),
        dataset=str(write_jsonl(folder / "rows.jsonl", rows)),
        demos=str(write_jsonl(folder / "demos.jsonl", demos)),
        reward="job_files:correct",
        tools="job_files:price",
        output_dir=str(folder / "run"),
        demo_steps=120,
        learning_rate=0.01,
        max_steps=0,
        dtype="float32",
        report_to="none",
    )
    train(config)
    assert Agent.load(folder / "run", tools=[job_files.price]).reply("old ab") == "3"
    return folder / "run"


def assert_a_client_can_use_tools(server, model, run):
    client = openai.OpenAI(base_url=str(server.base_url.join("v1")), api_key="none")
    request = {"model": model, "tools": Card.of(run).tools}

    def whole(chat):
        return client.chat.completions.create(messages=chat, **request).choices[0]

    def streamed(chat):
        with client.chat.completions.stream(messages=chat, **request) as stream:
            return stream.get_final_completion().choices[0]

    for ask in (whole, streamed):
        for items, answer in (("a", "1"), ("ab", "3")):
            chat = [{"role": "user", "content": f"old {items}"}]
            choice = ask(chat)
            assert choice.finish_reason == "tool_calls" and not choice.message.content
            chat.append(choice.message)
            for call, item in zip(choice.message.tool_calls, items, strict=True):
                arguments = json.loads(call.function.arguments)
                assert (call.function.name, arguments) == ("price", {"item": item})
                result = json.dumps(job_files.price(**arguments))
                chat.append({"role": "tool", "tool_call_id": call.id, "content": result})
            choice = ask(chat)
            assert (choice.finish_reason, choice.message.content) == ("stop", answer)


def test_calls_in_transformers_serve(shop_run, tmp_path, cli):
    assert cli("export", shop_run, tmp_path / "shop")[0] == 0
    with servers.transformers_serve(tmp_path / "shop") as client:
        assert_a_client_can_use_tools(client, str(tmp_path / "shop"), shop_run)


def test_calls_in_ollama(ollama_client, shop_run, tmp_path, cli):
    assert cli("export", shop_run, tmp_path / "shop.gguf", "--ollama", "shop")[0] == 0
    use_one_thread(ollama_client, "shop")
    assert_a_client_can_use_tools(ollama_client, "shop", shop_run)
    url = ollama_client.base_url.join("v1")
    served = json.loads(cli("eval", shop_run, "-m", "shop", "-b", url, "--json")[1])
    own = json.loads(cli("eval", "-m", shop_run, "--json")[1])
    assert served["metrics"]["success"] == own["metrics"]["success"]


def test_calls_in_llama_server(shop_run, tmp_path, cli):
    assert cli("export", shop_run, tmp_path / "shop.gguf")[0] == 0
    with servers.llama_server(tmp_path / "shop.gguf") as client:
        assert_a_client_can_use_tools(client, "shop", shop_run)


@pytest.fixture(scope="module", params=["smollm2", "qwen2_5"])
def greeter(request, tmp_path_factory):
    """A GGUF file whose model knows by heart two calls that have an argument called `name`."""
    folder = tmp_path_factory.mktemp("greeter")
    tokenizer = tokenizer_with(request.param)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    codec = ChatCodec(tokenizer)
    codec.tool_format.suit([GREET])
    codec.list_tools_briefly()
    [message, *_] = worked(("greet", {"name": "Ann"}), ("greet", {"name": "Bo"}))
    prompt, reply = codec.turn([QUESTION, message], [GREET])
    tokens = torch.tensor([prompt + reply])
    model = make_tiny_model(vocab_size=len(codec.tokenizer), head_dim=32, initializer_range=0.05)
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    for _ in range(150):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder / "base")
    base = load_model(str(folder / "base"), torch.float32)
    add_adapter(base, 4, 8, None, 0, None).save_pretrained(folder / "adapter")
    codec.save(folder / "adapter")
    Card(tools=[GREET]).write(folder / "adapter")
    export_gguf(str(folder / "adapter"), folder / "greeter.gguf", "f16")
    return folder / "greeter.gguf"


def greeted(client):
    request = {"model": "greeter", "messages": [QUESTION], "tools": [GREET]}
    [choice] = post(client, "/v1/chat/completions", **request)["choices"]
    assert choice["finish_reason"] == "tool_calls"
    calls = choice["message"]["tool_calls"]
    return [json.loads(call["function"]["arguments"])["name"] for call in calls]


def test_an_argument_called_name_in_ollama(ollama_client, greeter):
    ollama.create("greeter", greeter.with_suffix(".Modelfile"))
    use_one_thread(ollama_client, "greeter")
    assert greeted(ollama_client) == ["Ann", "Bo"]


def test_an_argument_called_name_in_llama_server(greeter):
    with servers.llama_server(greeter) as client:
        assert greeted(client) == ["Ann", "Bo"]


@pytest.mark.parametrize(("template", "cause"), [("old", "as text"), ("smollm2", "drops a call")])
def test_a_learned_format_that_ollama_does_not_parse_is_warned_of(template, cause, tmp_path):
    adapter = save_adapter(tmp_path, tokenizer=tokenizer_with(template))
    Card(tools=[GREET]).write(tmp_path / "adapter")
    with pytest.warns(DataWarning, match=cause):
        export_gguf(adapter, tmp_path / "a.gguf", "f16")


def test_a_classifier_answers_a_bare_text(ollama_client, trained_run, tmp_path, cli):
    out = tmp_path / "beer.gguf"
    assert cli("export", trained_run, out, "--with-prompt", "--ollama", "beer")[0] == 0
    use_one_thread(ollama_client, "beer")
    for rollout in RunFolder(trained_run).read_kept_stage()[:3]:
        chat = [{"role": "user", "content": rollout.text}]
        reply = post(ollama_client, "/v1/chat/completions", model="beer", messages=chat)
        assert reply["choices"][0]["message"]["content"] == rollout.reply
        assert rollout.text.encode() not in out.read_bytes()


# The command


def test_flags_that_do_not_apply_and_files_that_exist_are_refused(tmp_path, cli, monkeypatch):
    adapter = save_adapter(tmp_path)
    (tmp_path / "edited.Modelfile").write_text("mine")
    monkeypatch.setenv("PATH", "")
    for arguments, cause in [
        (["a", "--quantize", "q8_0"], "need a GGUF file"),
        (["a.gguf", "--dtype", "bfloat16"], "takes --quantize"),
        (["a.gguf", "--ollama", "a"], "not on PATH"),
        (["a.gguf", "--with-prompt"], "made from one text"),
        (["edited.gguf"], "exists already"),
    ]:
        status, _, errors = cli("export", adapter, tmp_path / arguments[0], *arguments[1:])
        assert status == 2 and cause in " ".join(errors.split())
    assert {file.name for file in tmp_path.iterdir()} == {"adapter", "base", "edited.Modelfile"}


def test_the_files_are_kept_if_ollama_refuses_them(ollama_client, tmp_path, cli):
    status, _, errors = cli(
        "export", save_adapter(tmp_path), tmp_path / "a.gguf", "--ollama", "a b"
    )
    assert status == 2 and "invalid model name" in errors and "ollama create" in errors
    assert (tmp_path / "a.gguf").exists() and (tmp_path / "a.Modelfile").exists()
