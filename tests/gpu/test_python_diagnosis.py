"""What dstop says of a job on a GPU that runs out of memory, hangs, waits too often or gets NaN."""

import textwrap

from python_job import PRELUDE, PythonJobTest
from support import NULL, only_null


class Diagnosis(PythonJobTest):
    def only_finding(self, snapshot, kind):
        self.assertEqual([finding["kind"] for finding in snapshot["findings"]], [kind])
        return snapshot["findings"][0]

    def assert_at_line(self, finding, number):
        """`number` counts from the script's first line."""
        line = len(PRELUDE.splitlines()) + 1 + number
        self.assertTrue(finding["source"].endswith(f"job.py:{line}"), finding)

    def test_an_allocation_that_fails_and_is_caught_on_the_spot_is_named(self):
        snapshot = self.watch("""
            def hungry(x):
                try:
                    torch.empty(2**40, device="cuda")
                except torch.OutOfMemoryError:
                    return x
            step = trainer(model.cuda())
            step(), step()
            model[1].forward = hungry
            step(), step()
        """)
        finding = self.only_finding(snapshot, "out_of_memory")
        self.assertEqual((finding["module"], finding["severity"]), ("1", "warning"))
        self.assertIn("4.00 TiB of GPU memory", finding["message"])
        self.assert_at_line(finding, 3)

    def test_a_leak_on_the_gpu_is_named_with_its_module(self):
        snapshot = self.watch("""
            kept = []
            model[1].register_forward_hook(lambda _, __, y: kept.append(y.detach()))
            step = trainer(model.cuda(), torch.ones(2**14, 16, device="cuda"))
            for _ in range(300):
                step(), time.sleep(0.01)
        """)
        finding = next(it for it in snapshot["findings"] if it["kind"] == "memory_growth")
        self.assertEqual(finding["module"], "1")
        self.assertIn("GPU memory grows by 1.00 MiB a step", finding["message"])
        self.assertGreater(snapshot["ranks"][0]["memory"]["allocator"]["allocated"], 250 << 20)

    def test_many_waits_on_one_line_are_named_and_one_a_step_is_healthy(self):
        script = """
            step = trainer(model.cuda())
            for _ in range(20):
                loss = step()
                sum(loss.item() for _ in range({}))
        """
        self.assert_at_line(self.only_finding(self.watch(script.format(40)), "host_syncs"), 4)
        self.assertEqual(self.watch(script.format(1))["findings"], [])

    def stalls(self, script):
        start = "step = trainer(model.cuda()); [step().item() for _ in range(12)]\n"
        end = "\n[(step(), time.sleep(0.1)) for _ in range(25)]"
        snapshot = self.watch(start + textwrap.dedent(script) + end)
        return [finding for finding in snapshot["findings"] if finding["kind"] == "stall"]

    @only_null
    def test_a_kernel_that_does_not_end_is_a_stall(self):
        [stall] = self.stalls("""
            def long(x):
                os.environ["NULL_GPU_KERNEL_US"] = "16000000"
                x = x.tanh()
                os.environ["NULL_GPU_KERNEL_US"] = "5"
                return x
            model[1].forward = long
            step().item()
            del model[1].forward
        """)
        self.assertIn("for its GPU, which is still in the forward pass", stall["message"])
        self.assertTrue(stall["past"])

    @only_null
    def test_a_long_wait_for_a_gpu_that_gets_on_is_no_stall(self):
        stalls = self.stalls("""
            os.environ["NULL_GPU_KERNEL_US"] = "100000"
            before = count("launches")
            while count("launches") < before + 180:
                loss = step()
            loss.item()
            os.environ["NULL_GPU_KERNEL_US"] = "5"
        """)
        self.assertEqual(stalls, [])

    def test_a_nan_is_found_without_a_wait(self):
        if NULL:
            self.env["NULL_GPU_BYTE"] = "255"  # Every value reads back as NaN.
        snapshot = self.watch("""
            class Log(nn.Module):
                def forward(self, x):
                    return (x - x - 1).log()
            step = trainer(nn.Sequential(linear(), Log()).cuda())
            before = count("syncs") if os.environ["DSTOP_NULL_GPU"] else 0
            [step() for _ in range(5)]
            tell(count("syncs") - before if os.environ["DSTOP_NULL_GPU"] else 0)
        """)
        finding = self.only_finding(snapshot, "non_finite")
        self.assertEqual((finding["step"], self.told()), (1, 0))
        if not NULL:
            self.assertEqual(finding["module"], "1")
