"""The engine on CUDA. Its CPU runs are the reference; other tests compare those with PyTorch."""

import json
import socket
import struct
import subprocess

import torch

from support import DSTOP, GPUS, NULL, GpuTest, modules, needs_two_gpus, only_null

# Heads of width 12, which flash attention pads to 16.
GPT2 = """
model_type = "gpt2"
n_embd = 48
n_layer = 2
n_head = 4
attn_pdrop = 0.0
embd_pdrop = 0.0
resid_pdrop = 0.0
"""
LLAMA = """
model_type = "llama"
hidden_size = 64
intermediate_size = 96
num_hidden_layers = 2
num_attention_heads = 4
num_key_value_heads = 2
"""
# Plain SGD without clipping hides no wrongly scaled gradient.
CONFIG = """
[data]
path = "corpus.txt"
tokenizer = "bytes"
seq_len = 32

[train]
steps = 3
global_batch = 8
clip = 0

[optimizer]
type = "sgd"
lr = 0.1

[model.config]
vocab_size = 256
max_position_embeddings = 2048
"""
ALL_HOOKS = 'profile.hooks=["flops:**","time:**","memory:**","numerics:**"]'
BF16 = "train.precision=bf16"


def flags(settings):
    return [word if word.startswith("--") else f"--set={word}" for word in settings]


def read_weights(file):
    content = bytearray(file.read_bytes())
    [length] = struct.unpack_from("<Q", content)
    header = json.loads(content[8 : 8 + length])
    del header["__metadata__"]
    values = torch.frombuffer(content, dtype=torch.float32, offset=8 + length)
    ranges = {name: [at // 4 for at in entry["data_offsets"]] for name, entry in header.items()}
    return {name: values[start:end] for name, (start, end) in ranges.items()}


def flops(snapshot):
    return {path: row["flops"] for path, row in modules(snapshot).items()}


class Engine(GpuTest):
    def setUp(self):
        super().setUp()
        lines = (f"{n} squared is {n * n}.\n" for n in range(2000))
        (self.folder / "corpus.txt").write_text("".join(lines))
        self.use(GPT2)

    def use(self, model):
        (self.folder / "train.toml").write_text(CONFIG + model)

    def train(self, *settings):
        """Returns the snapshot, with the output and the exported weights added."""
        ends = ["--snapshot=end.json", "--export=out", "--overwrite"]
        output = self.dstop("train.toml", *ends, *flags(settings))
        weights = read_weights(self.folder / "out/model.safetensors")
        return {**self.read_json("end.json"), "output": output, "weights": weights}

    def assert_like(self, run, reference, tolerance):
        self.assertTrue(all(rank["device"]["id"].startswith("cuda:") for rank in run["ranks"]))
        self.assertEqual(run["step"], reference["step"])
        self.assertEqual(flops(run), flops(reference))
        for step in run["steps"]:
            self.assertFalse(step["skipped"])
            self.assertGreater(step["time_ns"], 0)
        if NULL:
            return
        for step, expected in zip(reversed(run["steps"]), reversed(reference["steps"])):
            for field in ("loss", "grad_norm"):
                self.assertAlmostEqual(step[field] / expected[field], 1, delta=10 * tolerance)
        torch.testing.assert_close(run["weights"], reference["weights"], rtol=0, atol=tolerance)

    def test_one_rank_trains_and_counts_as_the_cpu_does(self):
        for model in (GPT2, LLAMA):
            self.use(model)
            reference = self.train("train.device=cpu")
            for precision, tolerance in [("fp32", 1e-4), ("bf16", 1e-2)]:
                with self.subTest(model=model.split()[2], precision=precision):
                    run = self.train(f"train.precision={precision}", ALL_HOOKS)
                    self.assert_like(run, reference, tolerance)
                    self.assertRegex(run["output"].splitlines()[0], r"training on cuda \(.+\)")

    def test_adapters_on_chats_train_and_count_as_the_cpu_does(self):
        self.use(LLAMA.replace("llama", "gemma3_text") + "head_dim = 16\nsliding_window = 12\n")
        chats = ({"prompt": f"{n} squared?", "completion": str(n * n)} for n in range(0, 400, 20))
        (self.folder / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
        template = (
            "{% for m in messages %}>{{ m.content }}{% endfor %}{{ '>' * add_generation_prompt }}"
        )
        (self.folder / "chat.jinja").write_text(template)
        job = ["data.path=chats.jsonl", "data.chat_template=chat.jinja", "lora.rank=4"]
        (self.folder / "held-out.jsonl").write_text('{"prompt": "a", "completion": "b"}')
        job += ["validation.path=held-out.jsonl"]
        reference = self.train("train.device=cpu", *job)
        for precision, tolerance in [("fp32", 1e-4), ("bf16", 1e-2)]:
            with self.subTest(precision=precision):
                run = self.train(f"train.precision={precision}", ALL_HOOKS, *job)
                self.assert_like(run, reference, tolerance)
                self.assertEqual(len(run["metrics"]["validation/loss"]), 1)

    def test_every_layout_trains_and_counts_as_the_cpu_does(self):
        self.use(LLAMA)
        reference = self.train("train.device=cpu")
        zero, pipeline = ["parallel.data=2", "parallel.zero=3"], ["parallel.pipeline=2"]
        for layout in (zero, pipeline, zero + pipeline):
            with self.subTest(layout=layout):
                run = self.train(ALL_HOOKS, *layout)
                self.assert_like(run, reference, 1e-4)
                ranks = range(len(run["ranks"]))
                backend = "NCCL" if len(ranks) <= GPUS else "Gloo"
                self.assertIn(f"over {backend}", run["output"].splitlines()[0])
                if NULL:
                    used = [
                        (it["contexts"], "ncclCommInitRankConfig" in it)
                        for it in self.counters(run)
                    ]
                    self.assertEqual(used, [([rank % GPUS], backend == "NCCL") for rank in ranks])

    def test_a_checkpoint_and_an_export_bring_the_weights_back(self):
        adam = ["optimizer.type=adamw", "optimizer.lr=1e-3", "optimizer.eps=1e-3"]
        reference = self.train("train.device=cpu", "--steps=4", *adam)
        saved = self.train("--steps=2", "parallel.pipeline=2", *adam)
        self.dstop("export", "dstop-runs/train-2", "again")
        again = read_weights(self.folder / "again/model.safetensors")
        # The null GPU fills small copies with one byte, and updates nothing.
        large = [name for name, values in again.items() if not NULL or values.nbytes > 2048]
        self.assertTrue(all(again[name].equal(saved["weights"][name]) for name in large))
        resumed = self.train("--steps=4", "--resume", *adam)
        self.assertEqual(resumed["resumed_from"], 2)
        self.assert_like(resumed, reference, 1e-4)
        if NULL:
            self.assertTrue(all(again[name].equal(resumed["weights"][name]) for name in large))

    def test_the_allocators_figures_are_read_between_steps(self):
        self.use(LLAMA)
        rank = self.train("--steps=3")["ranks"][0]
        read = rank["memory"]["allocator"]
        self.assertLessEqual(rank["bytes"]["params"], read["allocated"])
        self.assertTrue(read["allocated"] < read["peak"] <= read["reserved"] < read["capacity"])

    def test_grouped_heads_in_fp32_need_no_quadratic_memory(self):
        self.use(LLAMA)
        settings = ["data.seq_len=2048", "train.global_batch=1", "--steps=2"]
        run = self.train(ALL_HOOKS, *settings)
        held = modules(run)["model.layers.0.self_attn"]["memory"]["activations"]
        self.assertLess(held, 2048 * 2048 * 4)
        plan = json.loads(self.dstop("plan", "train.toml", "--json", *flags(settings[:2])))
        planned, found = (it["ranks"][0]["bytes"]["activations"] for it in (plan, run))
        self.assertAlmostEqual(planned / found, 1, delta=0.15)

    @only_null
    def test_a_step_waits_for_the_gpu_once_with_or_without_hooks(self):
        # So slow that every step is sampled.
        self.env["NULL_GPU_KERNEL_US"] = "200"
        self.use(LLAMA)
        layouts = (["profile.hooks=[]"], [ALL_HOOKS], ["parallel.data=2", "parallel.zero=3"])
        for settings in (*layouts, ["parallel.pipeline=2"]):
            with self.subTest(settings=settings):
                short, long = (
                    self.counters(self.train(f"--steps={steps}", BF16, *settings))
                    for steps in (2, 6)
                )
                more = [after["syncs"] - before["syncs"] for before, after in zip(short, long)]
                self.assertEqual(set(more), {4})

    def test_kernels_are_listed_or_said_to_be_unavailable_and_cost_no_wait(self):
        plain = self.train("--steps=6")
        run = self.train("--steps=6", 'profile.hooks=["flops:**","time:**","kernels:**"]')
        self.assert_like(run, plain, 1e-6)
        table = run["kernels"]
        self.assertTrue(table["on_gpu"])
        if NULL:
            self.assertIn("CUPTI reported nothing", table["unavailable"])
            self.assertEqual(self.counters(run)[0]["syncs"], self.counters(plain)[0]["syncs"])
            return
        head = [row for row in table["kernels"] if row["module"] == "lm_head"]
        counted = sum(row["flops"] for row in head if row["phase"] == "forward")
        self.assertAlmostEqual(counted / flops(run)["lm_head"]["forward"], 1, delta=1e-3)
        self.assertLess(table["idle_ns"], table["time_ns"])

    @only_null
    def test_times_are_the_gpus_and_not_those_of_launching(self):
        self.env["NULL_GPU_KERNEL_US"] = "2000"
        short, run = (self.train(f"--steps={steps}", "train.global_batch=2") for steps in (2, 3))
        launches = self.counters(run)[0]["launches"] - self.counters(short)[0]["launches"]
        self.assertEqual([step["step"] for step in run["steps"]], [1, 2, 3])
        self.assertGreaterEqual(run["steps"][-1]["time_ns"], 0.99 * 2e6 * launches)
        self.assertGreaterEqual(modules(run)["lm_head"]["time_ns"]["forward"], 0.99 * 2e6)

    def test_commands_see_the_latest_step(self):
        command = [DSTOP, "train.toml", "--steps=1000000", "--snapshot=end.json"]
        with subprocess.Popen(
            command, cwd=self.folder, env=self.env, stdout=subprocess.PIPE
        ) as run:
            self.addCleanup(run.kill)
            while b"step " not in (line := run.stdout.readline()):
                self.assertTrue(line, "the run ended")
            paused = int(self.dstop("ctl", "train", "pause").split()[-1])
            for verb in (["attach", "numerics", "**"], ["step"], ["snapshot", "live.json"]):
                self.dstop("ctl", "train", *verb)
            live = self.read_json("live.json")
            self.dstop("ctl", "train", "stop")
            run.communicate()
        self.assertEqual((run.returncode, live["step"]), (0, paused + 1))
        self.assertEqual(modules(live)["lm_head"]["numerics"]["output"]["count"], 8 * 32 * 256)

    @only_null
    def test_auto_stops_at_a_gpu_that_it_cannot_use_and_takes_the_cpu_where_none_shows(self):
        self.env["NULL_GPU_DRIVER"] = "12040"
        self.assertIn("supports CUDA 12.4", self.dstop("train.toml", code=2))
        self.env["CUDA_VISIBLE_DEVICES"] = ""
        self.assertIn("training on cpu", self.train()["output"].splitlines()[0])

    def test_a_plan_is_for_the_visible_gpus(self):
        self.env["CUDA_VISIBLE_DEVICES"] = "0"
        self.assertIn("this host's GPU of", self.dstop("plan", "train.toml"))
        self.env["CUDA_VISIBLE_DEVICES"] = str(GPUS)
        self.assertEqual(json.loads(self.dstop("plan", "train.toml", "--json"))["device"], "cpu")

    def train_as_slurm_does(self, gpus):
        """Two ranks, each of which sees one GPU. Returns rank 0's output and the snapshot."""
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        store = torch.distributed.TCPStore(
            "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach()
        )
        self.env.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(store.port), SLURM_NTASKS="2")
        self.env["TORCHELASTIC_USE_AGENT_STORE"] = "True"

        def become(rank):
            self.env.update(SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank))
            self.env["CUDA_VISIBLE_DEVICES"] = str(gpus[rank])

        arguments = ["rank", "train.toml", "--set=parallel.data=2", "--snapshot=end.json"]
        become(1)
        second = subprocess.Popen([DSTOP, *arguments], cwd=self.folder, env=self.env)
        self.addCleanup(second.kill)
        become(0)
        output = self.dstop(*arguments)
        self.assertEqual(second.wait(60), 0)
        return output, self.read_json("end.json")

    @needs_two_gpus
    def test_ranks_that_each_see_only_their_own_gpu_use_nccl(self):
        output, run = self.train_as_slurm_does(gpus=[0, 1])
        self.assertNotIn("Gloo", output)
        peaks = [rank["device"]["peak_flops"] for rank in run["ranks"]]
        self.assertEqual(run["hardware"]["peak_flops"], sum(peaks))
        if NULL:
            self.assertTrue(all(it.get("ncclAllReduce") for it in self.counters(run)))

    def test_ranks_that_turn_out_to_share_a_gpu_say_so(self):
        output, _ = self.train_as_slurm_does(gpus=[0, 0])
        self.assertIn("ranks 0 and 1 are on one GPU", output)
