"""Writes the same records with the tools that users have. Needs `datasets`."""

import bz2
import json
import lzma
from pathlib import Path

import datasets
import pyarrow
import pyarrow.feather
import pyarrow.parquet

HERE = Path(__file__).parent
TEXTS = ["one", None, "té"]

lines = [json.dumps({"text": text}).encode() + b"\n" for text in TEXTS]
# Each line is a stream of its own, as parallel compressors write them.
(HERE / "a.jsonl.xz").write_bytes(b"".join(map(lzma.compress, lines)))
(HERE / "a.jsonl.bz2").write_bytes(b"".join(map(bz2.compress, lines)))
table = pyarrow.table({"id": [1, 2, 3], "text": pyarrow.array(TEXTS, pyarrow.large_string())})
pyarrow.parquet.write_table(table, HERE / "brotli.parquet", compression="brotli")
pyarrow.feather.write_feather(table, HERE / "lz4.feather", compression="lz4", chunksize=2)
splits = {"train": TEXTS, "unsupervised": ["other"]}
saved = {name: datasets.Dataset.from_dict({"text": texts}) for name, texts in splits.items()}
datasets.DatasetDict(saved).save_to_disk(HERE / "saved", num_shards={"train": 2})
categorical = pyarrow.table({"text": pyarrow.array(["one", None, "té"]).dictionary_encode()})
pyarrow.feather.write_feather(categorical, HERE / "categorical.feather", compression="uncompressed")
# A column has one type, so the question gets a null `weight`.
chat = [{"role": "user", "content": "té?"}, {"role": "assistant", "content": "one", "weight": 1}]
chats = pyarrow.table({"messages": [chat]})
pyarrow.parquet.write_table(chats, HERE / "chats.parquet")
pyarrow.feather.write_feather(chats, HERE / "chats.arrow", compression="uncompressed")
