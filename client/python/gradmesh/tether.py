"""A script that becomes the program in its arguments, bound to end when its parent does.

Without it, a job would train on after its notebook's kernel was killed. It is a process of its own
because code that runs between fork and exec can deadlock in a process with threads.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    parent, *command = sys.argv[1:]
    # The signal can come once for each thread of the parent, and only this one counts just once.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGHUP))
    # With SIGPIPE blocked, a job that has lost its reader can still save a checkpoint.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    if os.getppid() == int(parent):
        try:
            os.execv(command[0], command)
        except OSError as error:
            print(f"cannot start {command[0]}: {error.strerror}", file=sys.stderr)
    sys.exit(127)
