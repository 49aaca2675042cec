"""`dstop run` on jobs that train on a GPU."""

import sys
import tempfile
import textwrap

from support import DSTOP, NULL, GpuTest, modules, needs_two_gpus, only_null

#: The least that a `Slow` module takes on a real GPU, and what each kernel then takes on the null.
SLOW_NS = 5_000_000

PRELUDE = """
import ctypes, json, os, subprocess, time
import torch
from torch import nn
from torch.nn import functional

def linear(inputs=16, outputs=16):
    return nn.Linear(inputs, outputs, bias=False)

class Slow(nn.Module):
    def forward(self, x):
        if x.is_cuda:
            torch.cuda._sleep(20_000_000)
        return x

def trainer(model, x=None, optimizer=None):
    x = torch.ones(8, 16, device="cuda") if x is None else x
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=1e-3)
    def step():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()
    return step

def ctl(step, *words):
    order = subprocess.Popen([os.environ["DSTOP"], "ctl", "job", *words])
    while order.poll() is None:
        step()
        time.sleep(0.02)
    assert order.returncode == 0

def count(name):
    return ctypes.CDLL(None).null_gpu_count(name.encode())

def tell(value):
    with open("told.json", "w") as file:
        json.dump(value, file)

torch.manual_seed(0)
model = nn.Sequential(linear(), nn.Tanh(), linear())
"""
#: The FLOPs of one product of `linear()` with a batch of 8.
PRODUCT = 2 * 8 * 16 * 16
BYTECODE = tempfile.TemporaryDirectory()


def tearDownModule():
    BYTECODE.cleanup()


def passes(forward, backward, recompute=0):
    return {"forward": forward, "backward": backward, "recompute": recompute}


class PythonJobTest(GpuTest):
    def setUp(self):
        super().setUp()
        # A torch that was installed without bytecode would be compiled anew by every job.
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)
        self.env.setdefault("PYTHONPYCACHEPREFIX", BYTECODE.name)

    def watch(self, script, launcher=()):
        """Runs the script after the prelude, and returns the last snapshot."""
        (self.folder / "job.py").write_text(PRELUDE + textwrap.dedent(script))
        self.env["DSTOP"] = DSTOP
        run = ["run", "--headless", "--name", "job", "--snapshot", "end.json", "--"]
        said = self.dstop(*run, sys.executable, *launcher, "job.py")
        self.assertNotIn("the agent", said)
        return self.read_json("end.json")

    def told(self):
        return self.read_json("told.json")

    def slow_down_the_null_gpu(self):
        self.env["NULL_GPU_KERNEL_US"] = str(SLOW_NS // 1000)

    def assert_flops(self, snapshot, expected):
        rows = modules(snapshot)
        self.assertEqual({path: rows[path]["flops"] for path in expected}, expected)

    def assert_losses_are_the_jobs(self, snapshot):
        """The job has told its last losses. On the null GPU they can only be present."""
        expected = self.told()
        shown = [step["loss"] for step in snapshot["steps"]][-len(expected) :]
        self.assertEqual(len(shown), len(expected))
        self.assertNotIn(None, shown)
        if not NULL:
            self.assertEqual(shown, expected)


class Timing(PythonJobTest):
    def assert_timed_by_the_gpu(self, snapshot, steps):
        self.assertEqual(snapshot["step"], steps)
        self.assertEqual(snapshot["ranks"][0]["device"]["id"], "cuda:0")
        self.assertGreaterEqual(modules(snapshot)["1"]["time_ns"]["forward"], 0.99 * SLOW_NS)
        for step in snapshot["steps"]:
            self.assertGreaterEqual(step["phases"]["forward"], 0.99 * SLOW_NS)
            self.assertEqual(sum(step["phases"].values()), step["time_ns"])

    def test_every_step_has_the_gpus_times_when_the_host_runs_ahead(self):
        self.slow_down_the_null_gpu()
        snapshot = self.watch("""
            step = trainer(nn.Sequential(linear(), Slow()).cuda())
            tell([loss.item() for loss in [step() for _ in range(24)]])
        """)
        self.assert_timed_by_the_gpu(snapshot, 24)
        self.assert_losses_are_the_jobs(snapshot)

    def test_the_device_follows_a_model_that_was_first_tried_on_the_cpu(self):
        self.slow_down_the_null_gpu()
        snapshot = self.watch("""
            model = nn.Sequential(linear(), Slow())
            model(torch.ones(8, 16))
            step = trainer(model.cuda())
            for _ in range(6):
                step().item()
        """)
        self.assert_timed_by_the_gpu(snapshot, 6)

    def test_the_device_follows_a_model_that_moves_in_mid_run_and_a_long_evaluation_is_timed(self):
        snapshot = self.watch("""
            model = nn.Sequential(linear(), Slow())
            step = trainer(model, torch.ones(8, 16))
            for _ in range(30):
                step()
            model.cuda()[1] = nn.Identity()
            step = trainer(model)
            for _ in range(30):
                step()
            x = torch.ones(8, 16, device="cuda")
            with torch.no_grad():
                for _ in range(1_500):
                    model(x)
            step()
        """)
        self.assertEqual(snapshot["ranks"][0]["device"]["id"], "cuda:0")
        self.assertGreaterEqual(snapshot["steps"][-1]["phases"]["forward"], 1_500 * 1_000)

    @only_null
    def test_the_agent_never_waits_for_the_gpu_and_gives_its_events_back(self):
        self.watch("""
            optimizer = torch.optim.AdamW(model.cuda().parameters(), fused=True)
            scaler, x = torch.amp.GradScaler(), torch.ones(8, 16, device="cuda")
            def step():
                with torch.autocast("cuda", torch.float16):
                    loss = model(x).sum()
                scaler.scale(loss).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
            step()
            before = count("syncs")
            for kind in ("memory", "numerics"):
                ctl(step, "attach", kind, "**")
                for _ in range(20):
                    step()
                    time.sleep(0.02)
            events = count("cudaEventCreateWithFlags") - count("cudaEventDestroy")
            tell([count("syncs") - before, events])
        """)
        syncs, events = self.told()
        self.assertEqual(syncs, 0)
        self.assertLess(events, 100)


class Counting(PythonJobTest):
    def test_attention_counts_the_heads_that_the_job_gave_whatever_the_kernel(self):
        snapshot = self.watch("""
            from torch.nn.attention import SDPBackend, sdpa_kernel
            from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

            class Attend(nn.Module):
                def __init__(self, kernel, width):
                    super().__init__()
                    self.kernels = [getattr(SDPBackend, kernel), SDPBackend.MATH]
                    self.heads = nn.Parameter(torch.ones(2, 4, 8, width, dtype=torch.bfloat16))
                def forward(self):
                    with sdpa_kernel(self.kernels, set_priority=True):
                        return functional.scaled_dot_product_attention(*[self.heads] * 3, scale=1)

            class All(nn.ModuleDict):
                def forward(self, x):
                    with set_checkpoint_early_stop(False):
                        return sum(checkpoint(m, use_reentrant=False).sum() for m in self.values())

            kernels = ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"]
            model = All({f"{k}_{w}": Attend(k, w) for k in kernels for w in (12, 16)})
            step = trainer(model.cuda())
            for _ in range(3):
                step()
        """)
        rows = modules(snapshot)
        self.assertEqual(len(rows), 7)
        for path in rows.keys() - {""}:
            forward = 4 * 2 * 4 * 8 * 8 * int(path[-2:])
            self.assertEqual(rows[path]["flops"], passes(forward, 2 * forward, forward), path)
        ops = [op["name"] for op in rows["FLASH_ATTENTION_12"]["ops"]]
        self.assertIn("_scaled_dot_product_flash_attention", ops)

    def test_a_second_derivative_counts_on_autograds_device_thread(self):
        snapshot = self.watch("""
            model = nn.Sequential(linear(), nn.Tanh(), linear(), nn.Tanh()).cuda()
            optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
            for _ in range(40):
                x = torch.ones(8, 16, device="cuda", requires_grad=True)
                [slope] = torch.autograd.grad(model(x).sum(), x, create_graph=True)
                slope.square().sum().backward()
                optimizer.step()
        """)
        # One product for the first derivative, two for its own, and two back through the forward.
        layer = passes(PRODUCT, 5 * PRODUCT)
        self.assert_flops(snapshot, {"0": layer, "1": passes(0, 0), "2": layer})

    def test_convolutions_are_rated_against_the_peak_that_they_can_reach(self):
        snapshot = self.watch("""
            model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.ConvTranspose2d(8, 8, 3, groups=2))
            step = trainer(model.cuda(), torch.ones(1, 4, 8, 8, device="cuda"))
            step()
            tell(torch.cuda.get_device_capability() >= (8, 0))
            ctl(step, "snapshot", "default.json")
            torch.backends.cudnn.allow_tf32 = False
            ctl(step, "attach", "flops", "**")
            for _ in range(3):
                step()
        """)
        each = 2 * 36 * 8 * 4 * 9
        self.assert_flops(snapshot, {"0": passes(each, each), "1": passes(each, 2 * each)})
        default = self.read_json("default.json")
        self.assertEqual(default["run"]["precision"], "tf32" if self.told() else "fp32")
        self.assertEqual(snapshot["run"]["precision"], "fp32")
        if NULL:
            peaks = [side["hardware"]["peak_flops"] for side in (default, snapshot)]
            self.assertEqual(peaks, [494e12, 67e12])

    def test_a_step_that_the_scaler_drops_under_a_fused_optimizer_is_marked(self):
        self.env.pop("NULL_GPU_BYTE", None)
        snapshot = self.watch(f"""
            optimizer = torch.optim.AdamW(model.cuda().parameters(), fused=True)
            scaler = torch.amp.GradScaler()
            if {NULL}:  # No kernel finds the overflow, but a copy to the GPU can say that one did.
                def flag(optimizer, *args):
                    optimizer.found_inf.copy_(torch.tensor(float(number == 2)))
                from torch.optim.optimizer import _global_optimizer_pre_hooks as hooks
                hooks["flag"] = flag
                hooks.move_to_end("flag", last=False)
            for number in range(4):
                optimizer.zero_grad()
                scaler.scale(model(torch.ones(8, 16, device="cuda")).mean()).backward()
                if number == 2:
                    model[0].weight.grad[0, 0] = torch.inf
                scaler.step(optimizer)
                scaler.update()
        """)
        self.assertEqual([s["skipped"] for s in snapshot["steps"]], [False, False, True, False])


class Numerics(PythonJobTest):
    @only_null
    def test_its_kernels_are_charged_to_no_module(self):
        self.env["NULL_GPU_KERNEL_US"] = "1000"
        snapshot = self.watch("""
            step = trainer(nn.Sequential(nn.Sequential(linear())).cuda())
            ctl(lambda: step().item(), "attach", "numerics", "0.0")
            for _ in range(3):
                step().item()
        """)
        rows = modules(snapshot)
        self.assertEqual(rows["0.0"]["numerics"]["output"]["count"], 8 * 16)
        # The hook launches over thirty kernels for the output, and as many for its gradient.
        self.assertGreater(snapshot["steps"][-1]["overhead_ns"], 60e6)
        module_time = sum(rows["0"]["time_ns"].values())
        self.assertLess(module_time, snapshot["steps"][-1]["overhead_ns"] / 3)

    def test_without_memory_it_leaves_figures_out_and_the_agent_goes_on(self):
        snapshot = self.watch("""
            class Wide(nn.Module):
                def forward(self, x):
                    return x[:1, :1].expand(1 << 12, 1 << 12)
            model = nn.Sequential(linear(), Wide())
            optimizer = torch.optim.SGD(model[0].cuda().parameters(), lr=0)
            x = torch.ones(8, 16, device="cuda")
            def step():
                hidden = model[0](x)
                model[1](hidden)
                hidden.sum().backward()
                optimizer.step()
            step()
            allowed = torch.cuda.memory_reserved() + (8 << 20)
            torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
            ctl(step, "attach", "numerics", "**")
            for _ in range(3):
                step()
        """)
        rows = modules(snapshot)
        self.assertIsNone(rows["1"]["numerics"]["output"])
        self.assertEqual(rows["0"]["numerics"]["output"]["count"], 8 * 16)
        self.assertEqual(rows["0"]["flops"], passes(PRODUCT, PRODUCT))
        self.assertEqual(sum("no memory free" in line["text"] for line in snapshot["log"]), 1)


class Graphs(PythonJobTest):
    @only_null
    def test_a_captured_graph_holds_only_the_jobs_own_kernels(self):
        self.watch("""
            torch.cuda.set_stream(torch.cuda.Stream())
            step = trainer(model.cuda())
            def graph_size():
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph(keep_graph=True)):
                    step()
                return graph.raw_cuda_graph()
            def sample_the_next_step():
                from dstop_agent.tracking import sampling
                sampling.is_chosen = lambda *args: True
                step()
            ctl(step, "detach", "all", "**")
            sizes = [graph_size()]
            for kind in ("flops", "time", "memory", "numerics"):
                ctl(step, "attach", kind, "**")
                sample_the_next_step()
                sizes.append(graph_size())
            tell(sizes)
        """)
        self.assertEqual(self.told(), self.told()[:1] * 5)

    def test_each_replay_of_a_whole_step_is_a_step_with_that_graphs_figures(self):
        self.slow_down_the_null_gpu()
        snapshot = self.watch("""
            torch.cuda.set_stream(torch.cuda.Stream())
            model = nn.Sequential(linear(), Slow(), linear()).cuda()
            optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
            graphs = []
            for rows in (24, 8):
                step = trainer(model, torch.ones(rows, 16, device="cuda"), optimizer)
                step()
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    graphs.append((graph, step()))
            losses = []
            for graph, loss in [graphs[1]] * 6 + [graphs[0]] * 6:
                graph.replay()
                losses.append(loss.clone())
            tell([loss.item() for loss in losses])
        """)
        self.assertEqual([s["samples"] for s in snapshot["steps"]], [24, 8] + [8] * 6 + [24] * 6)
        self.assertGreaterEqual(min(s["time_ns"] for s in snapshot["steps"]), 0.99 * SLOW_NS)
        self.assert_losses_are_the_jobs(snapshot)
        self.assert_flops(snapshot, {"": passes(6 * PRODUCT, 9 * PRODUCT)})
        self.assertEqual([row["time_ns"] for row in snapshot["modules"]], [None] * 4)
        self.assertEqual([row["calls"] for row in snapshot["modules"]], [1] * 4)

    def test_micro_batches_and_the_update_may_be_graphs_of_their_own(self):
        snapshot = self.watch("""
            torch.cuda.set_stream(torch.cuda.Stream())
            optimizer = torch.optim.SGD(model.cuda().parameters(), lr=1e-3)
            x = torch.ones(8, 16, device="cuda")
            trainer(model, x, optimizer)()
            with torch.cuda.graph(passes := torch.cuda.CUDAGraph()):
                model(x).sum().backward()
            with torch.cuda.graph(update := torch.cuda.CUDAGraph()):
                optimizer.step()
            for _ in range(20):
                passes.replay(), passes.replay(), update.replay()
        """)
        self.assertEqual([step["samples"] for step in snapshot["steps"]], [8] + [16] * 20)
        self.assertEqual(set(snapshot["steps"][-1]["phases"]), {"optimizer", "other"})
        self.assert_flops(snapshot, {"": passes(4 * PRODUCT, 6 * PRODUCT)})

    def test_a_graphed_module_is_timed_as_a_whole_and_counted_in_its_parts(self):
        snapshot = self.watch("""
            x = torch.ones(8, 16, device="cuda", requires_grad=True)
            weight = torch.ones(16, 16, device="cuda")
            model = nn.Sequential(linear(), nn.Sequential(linear(), linear()), nn.Identity()).cuda()
            torch.cuda.make_graphed_callables(model[1], (x,))
            model[2].forward = torch.cuda.make_graphed_callables(lambda x: x @ weight, (x,))
            step = trainer(model)
            for _ in range(40):
                step()
        """)
        self.assertEqual(snapshot["step"], 40)
        self.assert_flops(
            snapshot,
            {
                "1.1": passes(PRODUCT, 2 * PRODUCT),
                "2": passes(PRODUCT, PRODUCT),
                "": passes(4 * PRODUCT, 6 * PRODUCT),
            },
        )
        rows = modules(snapshot)
        self.assertIsNone(rows["1.1"]["time_ns"])
        self.assertGreater(rows["1"]["time_ns"]["backward"], 0)
        self.assertEqual([row["calls"] for row in rows.values()], [1] * 6)

    def test_a_graph_whose_capture_was_not_seen_leaves_the_flops_blank(self):
        snapshot = self.watch("""
            from concurrent.futures import ThreadPoolExecutor
            torch.cuda.set_stream(torch.cuda.Stream())
            x, graph = torch.ones(8, 16, device="cuda"), torch.cuda.CUDAGraph()
            optimizer = torch.optim.SGD(model.cuda().parameters(), lr=1e-3)
            trainer(model, x, optimizer)()
            def capture():
                with torch.cuda.graph(graph):
                    model(x).sum().backward()
            with ThreadPoolExecutor() as pool:
                pool.submit(lambda: (x @ x.T, capture())).result()
            for _ in range(5):
                graph.replay()
                optimizer.step()
        """)
        self.assertEqual(snapshot["step"], 6)
        figures = [(row["flops"], row["time_ns"]) for row in snapshot["modules"]]
        self.assertEqual(figures, [(None, None)] * 4)


@needs_two_gpus
class SeveralGpus(PythonJobTest):
    def test_data_parallel_adds_up_its_copies(self):
        self.slow_down_the_null_gpu()
        snapshot = self.watch("""
            from torch.utils.checkpoint import checkpoint
            class Recomputed(nn.Sequential):
                def forward(self, x):
                    return checkpoint(super().forward, x, use_reentrant=self.reentrant)
            blocks = [Recomputed(linear(), nn.Tanh()) for _ in range(2)]
            blocks[0].reentrant, blocks[1].reentrant = True, False
            model = nn.Sequential(linear(), Slow(), *blocks).cuda()
            step = trainer(nn.DataParallel(model, [0, 1]))
            tell([step().item() for _ in range(10)])
        """)
        self.assertEqual([step["samples"] for step in snapshot["steps"]], [8] * 10)
        self.assert_losses_are_the_jobs(snapshot)
        block = passes(PRODUCT, 2 * PRODUCT, PRODUCT)
        whole = passes(3 * PRODUCT, 5 * PRODUCT, 2 * PRODUCT)
        self.assert_flops(snapshot, {"": whole, "2.0": block, "3.0": block})
        rows = modules(snapshot)
        self.assertEqual((rows[""]["calls"], rows["0"]["calls"]), (1, 2))
        self.assertGreaterEqual(rows["1"]["time_ns"]["forward"], 0.99 * SLOW_NS)
        self.assertTrue(all(rows["2.0"]["time_ns"].values()), rows["2.0"])
        if NULL:
            self.assertEqual(snapshot["hardware"]["peak_flops"], 2 * 67e12)

    def test_a_model_split_over_two_gpus_has_no_times_from_the_wrong_clock(self):
        snapshot = self.watch("""
            model[0].to(0), model[2].to(1)
            model[2].register_forward_pre_hook(lambda module, inputs: inputs[0].to(1))
            step = trainer(model)
            tell([loss.item() for loss in [step() for _ in range(4)]])
        """)
        self.assert_losses_are_the_jobs(snapshot)
        self.assert_flops(snapshot, {"": passes(2 * PRODUCT, 3 * PRODUCT)})
        rows = modules(snapshot)
        self.assertGreater(rows["0"]["time_ns"]["forward"], 0)
        self.assertIsNone(rows["2"]["time_ns"])

    def test_each_rank_of_ddp_keeps_to_its_gpu(self):
        self.env.pop("NULL_GPU_BYTE", None)  # DDP reads the order of its buckets from the GPU.
        self.env.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        self.env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        # The ranks meet through files, so that nothing listens beyond loopback.
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
        torchrun += ["--rdzv-conf=store_type=file", "--rdzv-endpoint=rendezvous"]
        script = """
            rank, meeting = int(os.environ["RANK"]), f"file://{os.getcwd()}/meeting"
            torch.distributed.init_process_group("cpu:gloo,cuda:nccl", meeting, None, 2, rank)
            model = nn.parallel.DistributedDataParallel(model.to(rank), [rank], init_sync=False)
            step = trainer(model, torch.ones(8, 16, device=rank))
            for _ in range(12):
                step()
                torch.distributed.all_reduce(torch.ones(1))  # The null GPU's NCCL waits for nobody.
            torch.distributed.destroy_process_group()
        """
        snapshot = self.watch(script, [*torchrun, "--local-addr=127.0.0.1"])
        self.assertEqual(snapshot["step"], 12)
        self.assertEqual([rank["device"]["id"] for rank in snapshot["ranks"]], ["cuda:0", "cuda:1"])
        self.assert_flops(snapshot, {"": passes(4 * PRODUCT, 6 * PRODUCT)})
        if NULL:
            self.assertEqual([rank["contexts"] for rank in self.counters(snapshot)], [[0], [1]])


class Streams(PythonJobTest):
    def test_only_a_collective_that_holds_up_the_step_has_a_phase(self):
        self.env["NCCL_SOCKET_IFNAME"] = "lo"
        snapshot = self.watch("""
            meeting = f"file://{os.getcwd()}/meeting"
            torch.distributed.init_process_group("nccl", meeting, None, 1, 0)
            step, side, values = trainer(model.cuda()), torch.cuda.Stream(), torch.ones(8).cuda()
            for _ in range(6):
                with torch.cuda.stream(side):
                    torch.distributed.all_gather_into_tensor(torch.empty_like(values), values)
                torch.distributed.all_reduce(torch.ones_like(values))
                step()
            torch.distributed.destroy_process_group()
        """)
        self.assertIn("reduce", snapshot["phases"])
        self.assertNotIn("gather", snapshot["phases"])
