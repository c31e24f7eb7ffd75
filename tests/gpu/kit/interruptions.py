"""Kills a job in two ways, and compares its end with that of an undisturbed job."""

import os
import signal

from harness import wait_for
from outputs import Output
from recovery import checkpoint_steps, history, sturdy_job, with_steps

BATCH_SIZE = 24
MORE_STEPS = 15


def await_while_training(running, condition, what):
    def is_met():
        assert running.process.returncode is None, (
            f"the job ended:\n{running.process.stderr[-1500:]}"
        )
        return condition()

    wait_for(is_met, what)


def judge_kill_and_resume(device, judge, **mesh):
    """A rank is killed and the job recovers. Then all its processes are, and it is resumed."""
    job = sturdy_job(
        device.sandbox.directory, train={"batch_size": BATCH_SIZE}, checkpoint={"every_steps": 20}
    )
    running = device.start(job, {"recovery.max_retries": 1}, **mesh)
    output = Output(running.directory)

    def has_recovered():
        after_the_kill = history(output).partition("has failed")[2]
        return "committed the checkpoint" in after_the_kill.partition("training restarted")[2]

    await_while_training(running, lambda: checkpoint_steps(output), "a checkpoint")
    pids = device.sandbox.rank_pids()
    os.kill(pids[max(pids)], signal.SIGKILL)
    await_while_training(running, has_recovered, "a checkpoint of the next attempt")
    device.kill_all()
    running.process.wait()
    device.sandbox.assert_no_process_left()

    newest = checkpoint_steps(output)[-1]
    job = with_steps(job, newest + MORE_STEPS)
    resuming = device.start(job, out=output.directory, **mesh)
    undisturbed = device.start(job, **mesh).result()
    resumed = resuming.result()

    judge.note(f"the job was resumed from step {newest}")
    rows = sum(resumed.rows_by_rank)
    judge.expect(
        rows <= MORE_STEPS * BATCH_SIZE, f"the resumed job went back, and took {rows} rows"
    )
    judge.same_bits(resumed, undisturbed)
