"""`dstop run` on jobs that train on several GPUs."""

from python_job import PRODUCT, SLOW_NS, PythonJobTest, passes
from support import NULL, modules, needs_two_gpus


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
