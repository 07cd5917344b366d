"""Real Redis, Valkey and S3 servers on loopback. ``make servers`` installs them."""

import os
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress

import redis

from kvresume.tools.launch import free_port
from tests.rig.faults import eventually
from tests.rig.programs import program

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # or a client without keys would ask the host


class Server:
    def __init__(self, folder):
        self.folder, self.port, self.process = folder, free_port(), None
        folder.mkdir(exist_ok=True)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(self.command(), cwd=self.folder, stdout=log, stderr=log)
        eventually(self._is_listening)

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextmanager
    def hung(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def _is_listening(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True


class Redis(Server):
    def __init__(self, folder, *flags, name="redis-server", password=None):
        super().__init__(folder)
        self._flags = [*flags, *(["--requirepass", password] if password else [])]
        self._name = name
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis("127.0.0.1", self.port, password=password, protocol=2)

    def command(self):
        flags = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        return [program(self._name), *flags, *self._flags]

    def page_keys(self):
        return [key for key in self.client.keys("kvresume@*") if b"canary".hex() not in str(key)]


class TlsRedis(Redis):
    def command(self):
        self.url, self.certificate = f"rediss://127.0.0.1:{self.port}", self.folder / "ca.pem"
        for words in (
            "-subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign",
            "-subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key"
            " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
        ):
            command = f"openssl req -x509 -newkey rsa:2048 -nodes {words}".split()
            subprocess.run(command, cwd=self.folder, check=True, capture_output=True)
        flags = f"--port 0 --tls-port {self.port} --tls-auth-clients no"
        return (
            super().command()
            + f"{flags} --tls-cert-file server.pem --tls-key-file server.key".split()
        )


@contextmanager
def cluster(folder, name="valkey-server"):
    """Three primaries. Yields the URL and the nodes."""
    folder.mkdir()
    buses = [free_port() for _ in range(3)]
    flags = ["--cluster-enabled", "yes", "--cluster-port"]
    nodes = [Redis(folder / str(bus), *flags, str(bus), name=name) for bus in buses]
    with nodes[0], nodes[1], nodes[2]:
        for node, slots in zip(nodes, [(0, 5000), (5001, 11000), (11001, 16383)], strict=True):
            node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, buses[0])
        for node in nodes:
            info = node.client.execute_command
            eventually(lambda info=info: b"cluster_state:ok" in info("CLUSTER", "INFO"))
        yield f"{nodes[0].url}?cluster=true", nodes


class S3(Server):
    SECRET = "s3-hunter2"

    def command(self):
        # The bucket is the first part of the host's name.
        (self.folder / "data" / "127").mkdir(parents=True, exist_ok=True)
        flags = ["--addr", f"127.0.0.1:{self.port}", "--auth-key", f"access,{self.SECRET}"]
        return [
            program("rclone"),
            "serve",
            "s3",
            "data",
            *flags,
            "--config",
            os.devnull,
            "--force-path-style=false",
        ]

    @property
    def config(self):
        return {
            "type": "s3",
            "s3_endpoint": f"127.0.0.1:{self.port}",
            "s3_region": "us-east-1",
            "s3_num_io_threads": 1,
            "s3_prefer_http2": False,
            "disable_tls": True,
            "aws_access_key_id": "access",
            "aws_secret_access_key": self.SECRET,
        }

    def files(self):
        return [f for f in self.folder.glob("data/*/kvresume@*") if b"canary".hex() not in f.name]
