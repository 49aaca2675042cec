"""Work that only a GPU does, in Python jobs."""

from python_job import PRODUCT, PythonJobTest, passes
from support import NULL, modules, only_null


class Counting(PythonJobTest):
    def test_packed_attention_counts_each_sequence_by_its_length(self):
        self.env.pop("NULL_GPU_BYTE", None)  # The lengths are read from the GPU.
        snapshot = self.watch("""
            from torch.nn.attention.varlen import varlen_attn
            class Packed(nn.Module):
                def forward(self, x):
                    heads = x.view(8, 2, 8).half()
                    return varlen_attn(heads, heads, heads, starts, starts, 5, 5).float()
            starts = torch.tensor([0, 5, 8], dtype=torch.int32).cuda()
            step = trainer(nn.Sequential(linear(), Packed()).cuda())
            for _ in range(20):
                step()
        """)
        attention = 4 * 2 * 8 * (25 + 9)
        self.assert_flops(snapshot, {"1": passes(attention, 2 * attention)})
        self.assertNotIn("lower_bound", modules(snapshot)[""])

    def test_a_compiled_model_is_counted_while_cuda_graphs_replay_it(self):
        snapshot = self.watch("""
            step = trainer(torch.compile(model.cuda(), backend="cudagraphs"))
            for _ in range(30):
                step()
        """)
        expected = {"0": passes(PRODUCT, PRODUCT), "2": passes(PRODUCT, 2 * PRODUCT)}
        self.assert_flops(snapshot, expected)
        self.assertIsNone(modules(snapshot)["2"]["time_ns"])
        self.assertGreater(modules(snapshot)[""]["time_ns"]["backward"], 0)

    @only_null
    def test_padding_experts_a_loss_divisor_and_the_kernels_hook_never_wait(self):
        snapshot = self.watch("""
            class Experts(nn.Linear):
                num_experts = 4
                def forward(self, x, chosen):
                    return super().forward(x)
            class Net(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.table, self.experts = nn.Embedding(4, 16), Experts(16, 16)
                def forward(self, input_ids, attention_mask):
                    return self.experts(self.table(input_ids), input_ids)
            model, ids = Net().cuda(), torch.ones(2, 8, dtype=torch.long).cuda()
            optimizer = torch.optim.SGD(model.parameters())
            def step():
                for _ in range(2):
                    (model(input_ids=ids, attention_mask=ids).sum() / ids.sum()).backward()
                optimizer.step()
            step()
            before = count("syncs")
            ctl(step, "attach", "kernels", "**")
            for _ in range(8):
                step()
            tell(count("syncs") - before)
        """)
        self.assertEqual(self.told(), 0)
        self.assertIn("padding", snapshot["steps"][-1])

    def test_the_kernels_hook_lists_a_modules_kernels(self):
        snapshot = self.watch("""
            step = trainer(model.cuda())
            step()
            ctl(step, "attach", "kernels", "**")
            for _ in range(8):
                step()
        """)
        found = snapshot["kernels"]
        if NULL:
            self.assertIn("CUPTI", found["unavailable"])
            return
        own = [it for it in found["kernels"] if (it["module"], it["phase"]) == ("2", "forward")]
        self.assertEqual(sum(it["flops"] or 0 for it in own), PRODUCT)
        self.assertLess(found["idle_ns"], found["time_ns"])
