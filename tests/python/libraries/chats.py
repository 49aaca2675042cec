"""A tiny model with a tokenizer and a chat template, and the labels that its chats should have."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers

from models import TEXT, save_model

VOCABULARY = 330
LENGTH = 60
#: The settings that train on chats.jsonl.
CHAT_DATA = {"path": "chats.jsonl", "tokenizer": "model", "seq_len": LENGTH}
#: It leans on what Jinja has from Python, and on how `transformers` trims blocks.
TEMPLATE = """{{ bos_token }}
{%- set state = namespace(turns=0) %}
{% if tools %}
    {{- tools | tojson }}
{% endif %}
{% for message in messages %}
    {% if message.role not in ["system", "user", "assistant"] %}
        {{- raise_exception("no such role: " + message.role) }}
    {% endif %}
    {% set state.turns = state.turns + 1 %}
<|turn|>{{ message["role"].upper()[:1] }}{{ state.turns }}
{{ message.content.strip().split("#")[-1] }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}
<|turn|>A{{ messages | length + 1 }}
{% endif %}
"""
WORDS = TEXT.decode().split()


def save_chat_model(family="llama", **settings):
    folder = save_model(family, vocab_size=VOCABULARY, **settings)
    core = tokenizers.ByteLevelBPETokenizer()
    special = ["<s>", "</s>", "<|turn|>"]
    core.train_from_iterator(
        [TEXT.decode()], VOCABULARY, special_tokens=special, show_progress=False
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder


def phrase(number):
    return " ".join(WORDS[7 * number :][: 1 + number % 3]) + " é"


def exchange(number):
    question, answer = phrase(2 * number), phrase(2 * number + 1)
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def mixed_chats(count):
    """Some have a system message, some several answers, some none, and some are too long."""
    system = [{"role": "system", "content": " Be brief. "}]
    forms = [
        exchange,
        lambda number: system + exchange(number),
        lambda number: exchange(number) + exchange(number + 1) + exchange(number)[:1],
        lambda number: exchange(number)[:1],
        lambda number: exchange(number) * 8,
    ]
    return [forms[number % len(forms)](number) for number in range(count)]


def write_records(records, file="chats.jsonl"):
    Path(file).write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def write_chats(chats, file="chats.jsonl"):
    return write_records(({"messages": chat} for chat in chats), file)


def chat_samples(chats, **variables):
    """Each chat's tokens, and which of them an answer adds after its generation prompt."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")

    def render(messages, **options):
        return tokenizer.apply_chat_template(messages, **options, **variables)["input_ids"]

    samples = []
    for chat in chats:
        tokens = torch.tensor(render(chat))
        is_label = torch.zeros(len(tokens), dtype=torch.bool)
        for turn, message in enumerate(chat):
            if message["role"] == "assistant":
                start = len(render(chat[:turn], add_generation_prompt=True))
                is_label[start : len(render(chat[: turn + 1]))] = True
        samples.append((tokens[: LENGTH + 1], is_label[: LENGTH + 1]))
    return samples
