"""A script that executes a command so that the command gets SIGHUP when its parent dies.

Usage: exec_with_parent.py PARENT_PID COMMAND...

`executable.run_program` starts `gradmesh` through this script. Without it, a job would keep
training after its notebook's kernel was killed. It is a script rather than a `preexec_fn`, because
code that runs between fork and exec can deadlock in a process with threads.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    parent, *command = sys.argv[1:]
    # The parent-death signal can arrive once for each of the parent's threads. gradmesh treats
    # repeated SIGHUPs as one, whereas a second SIGINT would stop it without a checkpoint.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGHUP))
    if os.getppid() == int(parent):
        try:
            os.execv(command[0], command)
        except OSError as error:
            print(f"cannot start {command[0]}: {error.strerror}", file=sys.stderr)
    sys.exit(127)
