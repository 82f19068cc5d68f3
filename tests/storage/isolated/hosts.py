"""Two real processes that save and restore together."""

import signal

import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy

from tests.storage.isolated.job import assert_same_here, finish, spread_state, train, two_processes
from tests.storage.support import checkpointer, contents, files, names


def test_each_process_writes_and_reads_only_its_own_shards(tmp_path):
    code = """
    from tests.storage.test_targets import bytes_read

    with checkpointer(folder / "run", max_checkpoints=2, save_gradients=True) as ckpt:
        assert ckpt.resume(spread_state(0)).step == 0
        for step in (1, 2, 3, 4):
            gradients = spread_state(-step % 9)["w"]
            ckpt.save(step, spread_state(step), gradients=gradients, metrics={"rank": rank})
        assert ckpt.rewind(3) == [4]
        assert ckpt.steps() == ckpt.verify() == [3]
        for spec in [("x",), (None, "x"), ()]:
            restored = ckpt.resume(spread_state(0, spec), donate=True)
            assert_same_here(restored.state, spread_state(3, spec))
        assert restored.metrics == {"rank": 0}
        assert_same(restored.gradients, np.asarray(spread_state(6, ())["w"]))

    large = {"w": spread(state_at(1, 2**22)["w"], "x"), "other": 1}
    with checkpointer(folder / "large", compress=False) as ckpt:
        ckpt.save(1, large)
        ckpt.wait()
        before = bytes_read()
        part = ckpt.restore({"w": large["w"]}).state
        print((bytes_read() - before) / large["w"].nbytes)
    assert_same_here(part["w"], large["w"])
    """
    with two_processes(code, tmp_path) as children:
        assert [0.5 <= float(share) < 0.6 for share in finish(children)] == [True, True]
    for part in ("ocdbt.process_0", "ocdbt.process_1"):
        written = sum(
            path.stat().st_size for path in files(tmp_path / "large/step_1/default" / part)
        )
        assert 2**23 <= written < 2**23 + 2**16
    assert names(tmp_path / "run") == ["step_3", "step_4.rewound"]
    assert_same_here(checkpointer(tmp_path / "run").resume(spread_state(0)).state, spread_state(3))
    with ocp.PyTreeCheckpointer() as plain:
        np.testing.assert_array_equal(
            plain.restore(tmp_path / "run/step_3")["w"], spread_state(3)["w"]
        )


def test_each_process_imports_only_its_own_shards(tmp_path):
    values = np.random.default_rng(0).standard_normal((2048, 2048), np.float32)
    safetensors.numpy.save_file({"w": values}, tmp_path / "model.safetensors")
    code = """
    from jaxckpt import export_weights, import_weights
    from tests.storage.test_targets import bytes_read

    expected = spread(np.random.default_rng(0).standard_normal((2048, 2048), np.float32).T, "x")
    rename = {"kernel": ("w", "in out -> out in")}
    before = bytes_read()
    found = import_weights(folder, {"kernel": expected}, rename=rename)
    print((bytes_read() - before) / expected.nbytes)
    assert_same_here(found["kernel"], expected)
    with pytest.raises(jaxckpt.ConfigError, match="several processes"):
        export_weights(found, folder / f"out{rank}")
    """
    with two_processes(code, tmp_path) as children:
        assert [0.5 <= float(share) < 0.6 for share in finish(children)] == [True, True]


def test_a_process_is_lost_in_a_save_and_the_run_resumes_on_other_devices(tmp_path):
    code = """
    def die_before_syncing(event, args):
        if event == "open" and "ocdbt.process_1/d/" in str(args[0]):
            os.kill(os.getpid(), signal.SIGKILL)

    with checkpointer(folder, max_checkpoints=1) as ckpt:
        state = spread_state(0)
        for step in (1, 2, 3):
            state = train(state)
            ckpt.wait()
            if step == 3 and rank == 1:
                sys.addaudithook(die_before_syncing)
            ckpt.save(step, state, extra={"position": step})
    """
    with two_processes(code, tmp_path) as (first, second):
        assert second.wait(240) == -signal.SIGKILL
        first.communicate(timeout=240)
        assert first.returncode != 0
    assert len(names(tmp_path)) == 2 and checkpointer(tmp_path).verify() == [2]

    code = """
    with checkpointer(folder, max_checkpoints=1) as ckpt:
        restored = ckpt.resume(spread_state(9, (None, "x")))
        ckpt.save(3, train(restored.state))
    print(jax.device_count(), restored.step, restored.extra)
    """
    with two_processes(code, tmp_path, devices=3) as children:
        assert finish(children) == ["6 2 {'position': 2}"] * 2
    assert names(tmp_path) == ["step_3"]
    resumed = checkpointer(tmp_path).resume(spread_state(9)).state
    unbroken = train(train(train(spread_state(0))))
    np.testing.assert_allclose(resumed.pop("w"), unbroken.pop("w"), atol=1e-5)
    assert_same_here(resumed, unbroken)


def test_damage_and_failures_on_one_process_are_seen_by_both(tmp_path):
    code = """
    import resource
    from jaxckpt import CheckpointError, ConfigError, CorruptCheckpointError

    ckpt = checkpointer(folder, max_checkpoints=2, compress=False)
    for step in (1, 2):
        ckpt.save(step, spread_state(step))
    ckpt.wait()
    if rank == 1:
        for path in (folder / "step_2/default/ocdbt.process_1/d").iterdir():
            if path.stat().st_size > 9000:
                flip(path, 100)
    with pytest.raises(CorruptCheckpointError, match=r"process 1.*Step 2 "):
        ckpt.restore({"w": spread_state(0)["w"]})
    with pytest.warns(UserWarning, match="Resuming from step 1"):
        assert_same_here(ckpt.resume(spread_state(0)).state, spread_state(1))

    for error, message, call in [
        (ConfigError, r"save.2.*process 1 called save.3", lambda: ckpt.save(2 + rank, {})),
        (ConfigError, "extra is 0 on process 0", lambda: ckpt.save(2, {}, extra=rank)),
        (ConfigError, "process 1.*a object", lambda: ckpt.save(2, [1, object()][rank])),
        (CheckpointError, "differ in 'seed'", lambda: ckpt.save(2, {"seed": rank})),
        (CheckpointError, "differ in the keys", lambda: ckpt.save(2, {str(rank): 1})),
        (CheckpointError, "rewind", lambda: ckpt.save(1, {})),
        (CheckpointError, "Another Checkpointer", lambda: checkpointer(folder).save(2, {})),
        (CheckpointError, "'x' was not saved", lambda: ckpt.restore({["step", "x"][rank]: 0})),
    ]:
        with pytest.raises(error, match=message):
            call()
            ckpt.wait()

    ckpt.save(2, spread_state(2))
    ckpt.wait()
    if rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, resource.RLIM_INFINITY))
    ckpt.save(3, spread_state(3))
    with pytest.raises(CheckpointError, match=r"Saving step 3 .*process 1"):
        ckpt.close()
    print(ckpt.verify())
    """
    with two_processes(code, tmp_path) as children:
        assert finish(children) == ["[1, 2]"] * 2
    assert names(tmp_path) == ["step_1", "step_2", "step_2.damaged"]


def test_a_base_across_processes_is_checked_in_any_sharding(tmp_path):
    code = """
    base = spread_state(1)
    with checkpointer(folder, base=base) as ckpt:
        ckpt.save(1, base | {"bias": spread_state(2)["bias"]})
        target = spread_state(1, (None, "x"))
        restored = ckpt.resume(target).state
        assert restored["w"] is target["w"]
        assert_same_here(restored["bias"], spread_state(2)["bias"])
        for name, other in ("w", spread_state(2)["w"]), ("local", base["local"] + rank):
            with pytest.raises(jaxckpt.CheckpointError, match=f"not the one .* '{name}'"):
                ckpt.resume(target | {name: other})
    """
    with two_processes(code, tmp_path) as children:
        finish(children)
    assert sum(path.stat().st_size for path in files(tmp_path)) < 96 * 96
    assert checkpointer(tmp_path).resume(spread_state(1)).step == 1


def test_a_child_that_either_process_forks_during_a_save_can_close(tmp_path):
    code = """
    import threading

    forked = threading.Event()
    is_own = lambda event, args: event == "open" and f"process_{rank}/d/" in str(args[0])
    sys.addaudithook(lambda *call: is_own(*call) and forked.wait())
    with checkpointer(folder) as ckpt:
        ckpt.save(1, spread_state(1))
        if (child := os.fork()) == 0:
            signal.alarm(10)
            ckpt.close()
            os._exit(7)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        forked.set()
    """
    with two_processes(code, tmp_path) as children:
        assert finish(children) == ["7", "7"]
    assert checkpointer(tmp_path).verify() == [1]


def test_sigterm_to_one_process_saves_one_step_on_both(tmp_path):
    code = """
    ckpt = checkpointer(folder, checkpoint_frequency=10**9, save_on_sigterm=True)
    state = spread_state(0)
    try:
        for step in range(10, 10**6, 10):
            state = jax.block_until_ready(train(state))
            if step == 30 and rank == 1:
                os.kill(os.getpid(), signal.SIGTERM)
            ckpt.maybe_save(step, state)
    finally:
        print(step)
    """
    with two_processes(code, tmp_path) as children:
        stopped_at = list(map(int, finish(children, expect=143)))
    ckpt = checkpointer(tmp_path)
    assert stopped_at == ckpt.verify() * 2
    assert ckpt.restore().state["step"] == stopped_at[0] // 10 >= 3


def test_orbaxs_steps_an_exit_without_close_and_a_process_that_never_calls(tmp_path):
    with ocp.CheckpointManager(tmp_path / "its") as manager:
        manager.save(7, args=ocp.args.StandardSave({"w": spread_state(7)["w"]}))
    before = contents(tmp_path / "its")
    code = """
    from jaxckpt.storage import processes

    restored = checkpointer(folder / "its").resume({"w": spread_state(0)["w"]}, donate=True)
    assert_same_here(restored.state["w"], spread_state(7)["w"])
    checkpointer(folder / "ours").save(8, restored.state)
    processes.JOIN_SECONDS = 0.2
    if rank == 0:
        with pytest.raises(jaxckpt.CheckpointError, match="Process 1 did not answer in restore"):
            checkpointer(folder / "its").restore()
    """
    with two_processes(code, tmp_path) as children:
        finish(children)
    assert contents(tmp_path / "its") == before
    assert checkpointer(tmp_path / "ours").verify() == [8]
