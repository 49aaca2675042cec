"""`dstop run` on jobs that capture and replay CUDA graphs."""

from python_job import PRODUCT, SLOW_NS, PythonJobTest, passes
from support import modules, only_null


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
                sampling.Sampler.choose = lambda *args: (True, False)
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
