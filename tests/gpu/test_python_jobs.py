"""`dstop run` on eager jobs that train on one GPU."""

from python_job import PRODUCT, SLOW_NS, PythonJobTest, passes
from support import NULL, modules, only_null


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
