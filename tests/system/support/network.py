"""Simulates hosts with network namespaces. No host can resolve the name of another."""

import shlex
import shutil
import subprocess
import uuid

BIN = "/usr/sbin:/sbin:/usr/bin:/bin"


def tool(name):
    return shutil.which(name, path=BIN)


def why_unavailable():
    if missing := [name for name in ["ip", "nft", "unshare"] if not tool(name)]:
        return f"needs {', '.join(missing)}"
    trial = subprocess.run(
        [tool("unshare"), "--net", "--uts", "--mount", "true"], capture_output=True
    )
    return "needs the privilege to make namespaces" if trial.returncode else None


class Network:
    """Hosts on one switch. Host N has the address 10.77.0.N on its interface `lan`.

    Each host's first interface is a decoy, like Docker's, with the same address on every host.
    """

    def __init__(self):
        self._prefix = f"gradmesh-{uuid.uuid4().hex[:8]}-"
        self._made = []
        self._addresses = {}
        self._add_namespace("switch")
        self.ip("switch", "link add hub up type bridge")

    def add_host(self, name):
        self._add_namespace(name)
        address = self._addresses[name] = f"10.77.0.{len(self._addresses) + 1}"
        self.ip(name, "link add docker0 up type veth peer name unused")
        self.ip(name, "link set unused up")
        self.ip(name, "address add 172.17.0.1/16 dev docker0")
        self.ip(name, f"link add lan up type veth peer name {name} netns {self._prefix}switch")
        self.ip(name, f"address add {address}/24 dev lan")
        self.ip("switch", f"link set {name} master hub up")
        return address

    def address_of(self, name):
        return self._addresses[name]

    def shell_of(self, name, hostname=None, hidden=None):
        """Returns the command prefix for a host, on which the folder `hidden` looks empty."""
        hide = f"mount -t tmpfs -o ro none {shlex.quote(str(hidden))} && " if hidden else ""
        script = f'hostname {hostname or name} && {hide}exec "$@"'
        return [*self._enter(name), tool("unshare"), "--uts", "--mount", "sh", "-c", script, "sh"]

    def isolated_shell_of(self, name, disk, folders):
        """Returns the command prefix for a host that has its own of each of the `folders`.

        What it keeps in a folder is at that folder's path below `disk`. Only the last folder may
        have `disk` in it, and the command starts there.
        """
        steps = ["mount -t tmpfs none /dev/shm"]
        for folder in folders:
            (own := disk / folder.relative_to("/")).mkdir(parents=True, exist_ok=True)
            steps.append(shlex.join(["mount", "--bind", str(own), str(folder)]))
        script = " && ".join([*steps, shlex.join(["cd", str(folders[-1])]), 'exec "$@"'])
        return [*self.shell_of(name), "sh", "-c", script, "sh"]

    def cut(self, name, other=None):
        """Drops all packets between a host and `other`, or by default all other hosts."""
        peer = self._addresses[other] if other else "10.77.0.0/24"
        rules = f"""table ip cut {{
            chain in {{ type filter hook input priority 0; iifname lan ip saddr {peer} drop; }}
            chain out {{ type filter hook output priority 0; oifname lan ip daddr {peer} drop; }}
        }}"""
        self._run([*self._enter(name), tool("nft"), "-f", "-"], input=rules)

    def mend(self, name):
        self._run([*self._enter(name), tool("nft"), "flush", "ruleset"])

    def ip(self, name, command):
        self._run([tool("ip"), "-n", self._prefix + name, *command.split()])

    def close(self):
        for name in self._made:
            self._run([tool("ip"), "netns", "delete", self._prefix + name])

    def _add_namespace(self, name):
        self._run([tool("ip"), "netns", "add", self._prefix + name])
        self._made.append(name)
        self.ip(name, "link set lo up")

    def _enter(self, name):
        return [tool("ip"), "netns", "exec", self._prefix + name]

    @staticmethod
    def _run(command, **options):
        subprocess.run(command, check=True, text=True, **options)
