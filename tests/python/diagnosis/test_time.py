"""Where the time goes. Delays are sleeps far longer than a step, so a busy machine is no harm."""

import gc
import time

import torch

from faults import Function, Net, names_the_cause, only_finding, sgd, train_step


def train(run, steps, after_step, model=None):
    run.start_agent()
    model = model or Net()
    optimizer = sgd(model)
    for step in range(1, steps + 1):
        train_step(model, optimizer)
        after_step(step)
    return run.finish()


def test_a_line_that_slows_every_tenth_step_is_named_with_its_period(run):
    def upload(step):
        time.sleep(0.5 if step % 10 == 0 else 0)  # cause

    finding = only_finding(train(run, 65, upload), "slow_steps")
    assert names_the_cause(finding) and "every 10 " in finding["message"]


def test_long_collections_are_named(run):
    index = [[number] for number in range(2_000_000)]
    snapshot = train(run, 65, lambda step: step % 10 or gc.collect())
    assert "garbage" in only_finding(snapshot, "slow_steps")["message"] and index
    assert snapshot["time_spent"]["garbage_ns"] > 0


def test_slow_evaluations_and_saves_are_phases_and_no_findings(run):
    class SlowToSave:
        def __reduce__(self):
            time.sleep(0.3)
            return int, ()

    model = Net()
    model.head = torch.nn.Sequential(model.head, Function(lambda x: x))
    model.head[1].function = lambda x: (time.sleep(0 if model.training else 0.3), x)[1]

    def now_and_then(step):
        if step % 10 == 0:
            with torch.no_grad():
                model.eval()(torch.ones(1, 8))
            model.train()
            torch.save(SlowToSave(), "saved")

    snapshot = train(run, 55, now_and_then, model)
    assert snapshot["findings"] == []
    spent = snapshot["time_spent"]["phases"]
    assert min(spent["evaluation"], spent["checkpoint"]) >= 5 * 0.3e9
    assert all(sum(step["phases"].values()) == step["time_ns"] for step in snapshot["steps"])


def test_work_outside_the_model_has_its_line(run):
    def read(step):
        time.sleep(0.1)  # cause

    snapshot = train(run, 30, read)
    assert names_the_cause(only_finding(snapshot, "outside_model"))
    assert snapshot["hot_lines"][0]["source"]["function"] == "read"


def test_the_same_work_inside_the_model_is_healthy(run):
    model = torch.nn.Sequential(Net(), Function(lambda x: (time.sleep(0.1), x)[1]))
    assert train(run, 30, lambda step: None, model)["findings"] == []


def test_a_closures_own_time_is_no_part_of_the_update(run):
    run.start_agent()
    model = Net()
    optimizer = sgd(model)

    def closure():
        optimizer.zero_grad()
        loss = model(torch.ones(1, 8)).sum()
        time.sleep(0.05)
        loss.backward()

    for _ in range(4):
        optimizer.step(closure)
    assert run.finish()["steps"][-1]["phases"]["other"] >= 0.05e9


def test_a_slow_loader_has_its_line(run):
    class Slow(torch.utils.data.IterableDataset):
        def __iter__(self):
            for _ in range(30):
                time.sleep(0.1)  # cause
                yield torch.ones(8)

    run.start_agent()
    model = Net()
    optimizer = sgd(model)
    for batch in torch.utils.data.DataLoader(Slow()):
        train_step(model, optimizer, batch)
    assert names_the_cause(only_finding(run.finish(), "waiting_on_data"))


class Warming(torch.nn.Linear):
    def __init__(self, last):
        super().__init__(8, 1)
        self.seen, self.last = 0, last

    def forward(self, x):
        return super().forward(x) * self.seen  # cause


def compiled(run, last):
    run.start_agent()
    model = Warming(last)
    optimizer, fast = sgd(model), torch.compile(model, backend="eager")
    for step in range(12):
        model.seen = min(step, last)
        train_step(fast, optimizer)
    return run.finish()


def test_recompiles_name_their_guard(run):
    snapshot = compiled(run, last=100)
    finding = only_finding(snapshot, "recompile")
    assert "self.seen ==" in finding["message"] and names_the_cause(finding)
    assert snapshot["time_spent"]["phases"]["compile"] > 0


def test_a_few_compiles_are_healthy(run):
    assert compiled(run, last=2)["findings"] == []
