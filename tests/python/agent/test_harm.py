"""The job must not be able to tell that it is watched."""

import atexit
import copy
import io
import pickle
import signal
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from support import Calls, dstop, linear, trainer

BATCH = torch.ones(4, 8)


class Mixed(nn.Module):
    """Has much of what goes wrong under hooks and dispatch modes."""

    def __init__(self):
        super().__init__()
        act = nn.ReLU(inplace=True)
        self.image = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), act, nn.Flatten(2))
        self.encoder = nn.TransformerEncoderLayer(36, 4, 32, dropout=0.1, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(36, 36), act, nn.Dropout(0.2))
        self.gru = nn.GRU(36, 10, batch_first=True)
        self.lookup = nn.Embedding(5, 10, sparse=True)

    def forward(self, images):
        hidden = checkpoint(self.encoder, self.image(images), use_reentrant=False)
        hidden = checkpoint(self.mlp, hidden, use_reentrant=self.training)
        with torch.autocast("cpu", torch.bfloat16):
            hidden = self.mlp(hidden)
        states = self.gru(hidden.float())[0]
        return (states + 1).prod(1) + torch.where(
            states[:, 0] > 0, self.lookup(torch.tensor(1)), 0.5
        )


def train_mixed():
    torch.manual_seed(1)
    model = Mixed()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    figures = []
    for _ in range(3):
        optimizer.zero_grad()
        logits = model.train()(torch.randn(4, 3, 8, 8))
        loss = nn.functional.cross_entropy(logits, torch.arange(4), label_smoothing=0.1)
        loss.backward()
        optimizer.step()
        with torch.inference_mode():
            figures += [loss.detach(), model.eval()(torch.randn(4, 3, 8, 8))]
    return figures, model.state_dict(), torch.get_rng_state()


def test_no_bit_changes_with_every_kind_of_hook_on(run):
    expected = train_mixed()
    run.start_agent()
    torch.testing.assert_close(train_mixed(), expected, rtol=0, atol=0)
    step = trainer(linear(), BATCH)
    for kind in ("memory", "numerics"):
        run.order(step, "attach", kind, "**")
    torch.testing.assert_close(train_mixed(), expected, rtol=0, atol=0)
    rows = run.finish()["modules"]
    assert any(row["type"] == "GRU" and row["numerics"] and row["memory"] for row in rows)


def test_the_model_copies_pickles_traces_and_scripts_as_before(run):
    def pickled():
        torch.save(model, file := io.BytesIO())
        return file.getvalue()

    model = nn.Sequential(linear(), nn.Tanh())
    makers = [copy.deepcopy, torch.fx.symbolic_trace]
    if hasattr(torch.jit, "script"):
        makers += [torch.jit.script, lambda model: torch.jit.trace(model, BATCH)]
    for make in makers:
        make(model)  # Some leave marks of their own.
    before = pickled()
    run.start_agent()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for _ in range(2):
        output = model(BATCH)
        assert pickled() == before
        assert pickle.loads(pickle.dumps(nn.utils.clip_grad_norm_)) is nn.utils.clip_grad_norm_
        with torch.no_grad():
            assert all(torch.equal(make(model)(BATCH), output) for make in makers)
        output.sum().backward()
        optimizer.step()
    assert run.finish()["step"] == 2


def test_workers_and_threads_that_run_modules_are_left_out(run):
    model, transform = nn.Sequential(linear(), linear()), linear()
    run.start_agent()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    data = TensorDataset(torch.rand(8, 8))
    loader = DataLoader(
        data, 4, num_workers=1, collate_fn=lambda rows: transform(BATCH).detach() + rows[0][0]
    )
    for _ in range(2):
        for batch in loader:
            output = model(batch)
            thread = threading.Thread(target=model, args=[BATCH])
            thread.start()
            thread.join()
            output.sum().backward()
            optimizer.step()
    snapshot = run.finish()
    assert (snapshot["step"], len(snapshot["ranks"]), sum(snapshot.flops())) == (4, 1, 2_560)


@pytest.mark.parametrize("place", ["Tracker._begin", "Tracker.locate", "Step.row"])
def test_an_error_in_the_agent_turns_it_off_and_says_so(run, place, capfd):
    model = nn.Sequential(linear(), linear())
    expected = trainer(copy.deepcopy(model), BATCH)
    expected = [expected() for _ in range(4)]
    run.start_agent()
    from dstop_agent.tracking import tracker

    step = trainer(model, BATCH)
    losses = [step(), step()]
    owner, method = place.split(".")
    setattr(getattr(tracker, owner), method, lambda *arguments: 1 / 0)
    assert [*losses, step(), step()] == expected
    assert capfd.readouterr().err.count("The job goes on unwatched") == 1
    run.until(step, lambda now: now.findings("agent_off"))
    assert run.finish(agent_off=True)["step"] == 2


def test_an_exception_from_a_signal_handler_reaches_the_job_even_inside_the_agent(run):
    def preempted(*arguments):
        raise TimeoutError

    run.start_agent()
    from dstop_agent.tracking.tracker import Tracker

    step = trainer(nn.Sequential(linear(), linear()), BATCH)
    step()
    signal.signal(signal.SIGUSR1, preempted)
    locate = Tracker.locate
    Tracker.locate = lambda self: signal.raise_signal(signal.SIGUSR1)
    with pytest.raises(TimeoutError):
        step()
    Tracker.locate = locate
    step()
    step()
    assert sum(run.finish().flops()) == 2_560


def test_the_job_goes_on_if_dstop_dies_even_while_it_is_paused(run):
    def pause_and_kill():
        dstop("ctl", "job", "pause")
        run.kill_supervisor()

    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    run.start_agent()
    step = trainer(Calls(lambda m, x: m.layer(x), layer=linear()), BATCH)
    user = threading.Thread(target=pause_and_kill)
    user.start()
    while user.is_alive():
        step()
    losses = [step() for _ in range(100)]
    assert losses[-1] < losses[0] or losses[0] < 1e-6


@pytest.mark.parametrize("moment", ["start", "first call", "forward", "backward", "update", "exit"])
def test_the_job_goes_on_whenever_dstop_dies(run, moment, capfd):
    def die(now):
        if now == moment and run.supervisor.poll() is None:
            run.kill_supervisor()
            run.supervisor.wait()

    def train(model, die):
        def forward(module, inputs, output):
            die("forward" if losses else "first call")
            output.register_hook(lambda gradient: die("backward"))

        model[0].register_forward_hook(forward)
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.01), []
        optimizer.register_step_pre_hook(lambda *arguments: die("update"))
        for _ in range(20):
            losses.append(model(BATCH).square().mean())
            losses[-1].backward()
            optimizer.step()
        return losses

    model = nn.Sequential(linear(), linear())
    expected = train(copy.deepcopy(model), lambda now: None)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    die("start")
    run.start_agent()
    assert train(model, die) == expected
    die("exit")
    atexit._run_exitfuncs()
    assert run.supervisor.poll() is not None and "dstop" not in capfd.readouterr().err


def test_numerics_without_memory_leaves_figures_out_and_the_agent_goes_on(run):
    run.start_agent()
    from dstop_agent.probes import numerics

    summary = numerics._summary
    numerics._summary = lambda values: torch.empty(2**60) if len(values) > 32 else summary(values)
    step = trainer(nn.Sequential(linear(), linear(8, 16)), BATCH)
    run.order(step, "attach", "numerics", "**")
    step()
    rows = run.finish().rows
    assert rows["0"]["numerics"]["output"]["count"] == 32
    assert rows["1"]["numerics"]["output"] is None and rows["1"]["numerics"]["weight_norm"]


def test_a_supervisor_that_stops_reading_holds_nothing_up(run):
    run.start_agent()
    step = trainer(nn.Sequential(*(linear() for _ in range(50))), BATCH)
    step()
    run.supervisor.send_signal(signal.SIGSTOP)
    for _ in range(300):
        step()
    run.supervisor.send_signal(signal.SIGCONT)
    assert run.finish()["step"] == 301
