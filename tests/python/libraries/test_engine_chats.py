"""The engine on chats, against `transformers`' own rendering of them."""

import csv
import json
from pathlib import Path

import pytest
import transformers
from chats import (
    CHAT_DATA,
    LENGTH,
    TEMPLATE,
    chat_samples,
    exchange,
    mixed_chats,
    save_chat_model,
    write_chats,
    write_records,
)

from models import (
    GLOBAL_BATCH,
    GRID,
    assert_same_weights,
    load_model,
    mean_loss,
    paused_on_the_engine,
    train_in_pytorch,
    train_on_the_engine,
    write_config,
)
from support import NAME, dstop


@pytest.mark.parametrize(
    ("family", "settings", "layout"),
    [
        ("llama", {"head_dim": 16}, {}),
        ("gpt2", {}, GRID),
        ("mistral", {"sliding_window": 9}, GRID | {"model": {"recompute": True}}),
    ],
)
def test_only_answers_are_learnt_and_no_chat_sees_another(family, settings, layout):
    folder, chats = save_chat_model(family, **settings), mixed_chats(20)
    write_chats(chats)
    snapshot = train_on_the_engine(folder, steps=4, data=CHAT_DATA, **layout)
    model, samples = load_model(folder), chat_samples(chats)
    assert snapshot.losses == pytest.approx(train_in_pytorch(model, samples, 4), rel=1e-5)
    assert_same_weights(load_model("exported"), model)
    assert transformers.AutoTokenizer.from_pretrained("exported").chat_template == TEMPLATE
    cut = sum(len(tokens) > LENGTH for tokens, _ in samples)
    assert cut and any(f"cut {cut} chats" in line["text"] for line in snapshot["log"])
    assert not snapshot["findings"]


def test_no_work_goes_to_padding_or_to_logits_without_a_label():
    folder, chats = save_chat_model(), [exchange(number) for number in range(GLOBAL_BATCH)]
    write_chats(chats)
    snapshot = train_on_the_engine(folder, steps=2, data=CHAT_DATA)
    samples, config = chat_samples(chats), load_model(folder).config
    lengths = [len(tokens) - 1 for tokens, _ in samples]
    labels, width = sum(int(is_label.sum()) for _, is_label in samples), config.hidden_size
    assert len(set(lengths)) > 1 and snapshot["steps"][-1]["tokens"] == sum(lengths)
    assert snapshot.flops("lm_head")[0] == 2 * labels * width * config.vocab_size
    projections = 2 * sum(lengths) * 3 * width * width
    pairs = 4 * width * sum(length**2 for length in lengths)
    assert snapshot.flops("model.layers.0.self_attn")[0] == projections + pairs
    plan = json.loads(dstop("plan", "train.toml", "--json").stdout)
    assert plan["flops"] == pytest.approx(snapshot.rows[""]["flops"], rel=0.03)


def as_alpaca(question, answer):
    return {"instruction": question["content"], "input": "", "output": answer["content"]}


def as_sharegpt(question, answer):
    turns = [("human", question), ("gpt", answer)]
    return {"conversations": [{"from": who, "value": it["content"]} for who, it in turns]}


FORMS = {
    "pairs": lambda question, answer: {
        "prompt": question["content"],
        "completion": answer["content"],
    },
    "lists": lambda question, answer: {"prompt": [question], "completion": [answer]},
    "alpaca": as_alpaca,
    "sharegpt": as_sharegpt,
}


def write_table(records):
    with open("chats.csv", "w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)
    return file.name


def write_array(records):
    Path("chats.json").write_text(json.dumps(records, indent=2))
    return "chats.json"


@pytest.mark.parametrize(
    ("form", "write"),
    [*((form, write_records) for form in FORMS), ("alpaca", write_array), ("pairs", write_table)],
)
def test_every_form_of_a_record_is_the_same_chat(form, write):
    folder, chats = save_chat_model(), [exchange(number) for number in range(GLOBAL_BATCH)]
    path = write([FORMS[form](*chat) for chat in chats])
    snapshot = train_on_the_engine(folder, steps=1, data=CHAT_DATA | {"path": path})
    expected = mean_loss(load_model(folder), chat_samples(chats)).item()
    assert snapshot.losses == pytest.approx([expected], rel=1e-5)


@pytest.mark.parametrize("name", ["chats.parquet", "chats.arrow"])
def test_a_column_of_messages_holds_chats(name):
    path = Path(__file__).parents[2] / "inputs/formats" / name
    folder = save_chat_model()
    snapshot = train_on_the_engine(folder, steps=1, data=CHAT_DATA | {"path": str(path)})
    chat = [{"role": "user", "content": "té?"}, {"role": "assistant", "content": "one"}]
    expected = mean_loss(load_model(folder), chat_samples([chat])).item()
    assert snapshot.losses == pytest.approx([expected], rel=1e-5)


def test_plan_shows_a_chat_with_its_tools_and_its_labels_marked():
    folder, chat = save_chat_model(max_position_embeddings=512), exchange(1)
    sizes = [1, 2.5, 3.0, 1e-4, -1e-5, 1.5e-7, 1e15, 1e16, 2e-300, 10**17]
    tools = [{"name": "a<b", "sizes": sizes, "note": 'é " 1e-5'}]
    write_records([{"messages": chat, "tools": tools}])
    config = write_config(folder, steps=1, data=CHAT_DATA | {"seq_len": None})
    parts = json.loads(dstop("plan", config, "--json").stdout)["sample"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    whole = tokenizer.apply_chat_template(chat, tools=tools, tokenize=False)
    answer = chat[1]["content"] + "</s>\n"
    assert "".join(part["text"] for part in parts) == whole
    assert [part["text"] for part in parts if part["label"]] == [answer]
    assert "⟦" + answer.strip() in dstop("plan", config).stdout


#: As Mistral's, it shows the system message only in a question that has no answer yet.
MOVING_SYSTEM = """{% for it in messages[1:] %}{% if it.role == "user" %}\
[{{ messages[0].content if loop.last }}{{ it.content }}] \
{% else %}{{ it.content }}{{ (it.tool_calls or []) | map(attribute="function.name") | join }}</s>\
{% endif %}{% endfor %}"""


def test_labels_are_the_answers_alone_whatever_the_template_does_before_them():
    turns = [("system", "Be brief."), ("human", "One?"), ("gpt", "import"), ("human", "Two?")]
    turns += [("gpt", "import"), ("human", "Three?"), ("function_call", '{"name": "look"}')]
    chat = [{"from": who, "value": text} for who, text in turns]
    chat[2]["weight"] = 0.0
    write_chats([chat])
    Path("chat.jinja").write_text(MOVING_SYSTEM)
    config = write_config(save_chat_model(), 1, data=CHAT_DATA | {"chat_template": "chat.jinja"})
    parts = json.loads(dstop("plan", config, "--json").stdout)["sample"]
    unlearnt = ["[One?] import</s>[Two?]", "[Three?]"]
    texts = [part["text"].strip() for part in parts]
    assert texts == [unlearnt[0], "import</s>", unlearnt[1], "look</s>"]
    assert [part["label"] for part in parts] == [False, True] * 2


@pytest.mark.parametrize(
    ("second", "settings", "complaint"),
    [
        (exchange(1)[:1], {}, "nothing to learn"),
        (exchange(1), {"seq_len": 4}, "raise data.seq_len"),
        ([{"role": "judge", "content": "a"}], {}, "no such role: judge"),
        ([{"role": "user"}], {}, "chats.jsonl:2"),
        (exchange(1), {"tokenizer": "bytes"}, "data.chat_template"),
    ],
)
def test_chats_that_cannot_be_learnt_from_are_refused(second, settings, complaint):
    write_chats([exchange(0)[:1], second])
    config = write_config(save_chat_model(), steps=1, data=CHAT_DATA | settings)
    assert complaint in dstop(config, code=2).stderr


def test_generate_answers_through_the_template():
    folder, question = save_chat_model(), exchange(0)[:1]
    write_chats(mixed_chats(5))
    with paused_on_the_engine(write_config(folder, steps=10**6, lr=1e-4, data=CHAT_DATA)):
        flags = ["--chat", "--tokens", 8, "--json"]
        answer = dstop("ctl", NAME, "generate", question[0]["content"], *flags)
    prompt = transformers.AutoTokenizer.from_pretrained("exported").apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    expected = load_model("exported").generate(**prompt, max_new_tokens=8, do_sample=False)
    assert (
        json.loads(answer.stdout)["tokens"] == expected[0, prompt["input_ids"].numel() :].tolist()
    )


def test_epochs_take_each_chat_that_often():
    folder, chats = save_chat_model(), [exchange(number) for number in range(12)]
    write_chats(chats)
    data = CHAT_DATA | {"shuffle": True}
    steps = train_on_the_engine(folder, steps=None, data=data, train={"epochs": 2})["steps"]
    assert [step["epoch"] for step in steps] == pytest.approx([8 / 12, 16 / 12, 2])
    tokens = sum(len(tokens) - 1 for tokens, _ in chat_samples(chats))
    assert sum(step["tokens"] for step in steps) == 2 * tokens
