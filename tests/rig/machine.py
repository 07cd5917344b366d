"""The files in /proc, /sys and /dev that describe a machine, in a folder."""

MIB, GIB = 2**20, 2**30


class Machine:
    def __init__(self, root):
        self.root = root
        self.host(100 * GIB, 90 * GIB)

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(f"{text}\n")

    def host(self, total_bytes, free_bytes):
        kib = {"MemTotal": total_bytes // 1024, "MemFree": 4, "MemAvailable": free_bytes // 1024}
        self.write({"proc/meminfo": "\n".join(f"{name}:   {n} kB" for name, n in kib.items())})

    def cgroup(self, limit_bytes, held_bytes):
        """Version 2, with the limit on the parent, and the rest of it full of page cache."""
        cache_bytes = limit_bytes - held_bytes
        self.write(
            {
                "proc/self/cgroup": "0::/pod/engine",
                "sys/fs/cgroup/pod/engine/memory.max": "max",
                "sys/fs/cgroup/pod/memory.max": limit_bytes,
                "sys/fs/cgroup/pod/memory.current": limit_bytes,
                "sys/fs/cgroup/pod/memory.stat": f"anon {held_bytes}\ninactive_file {cache_bytes}",
            }
        )

    def gpus(self, on_host, in_container):
        """Beside an NVSwitch and the server's own display adapter."""
        devices = [("0x10de", "0x068000"), ("0x1a03", "0x030000")]
        for number, ids in enumerate(devices + [("0x10de", "0x030200")] * on_host):
            folder = f"sys/bus/pci/devices/0000:{number:02x}:00.0"
            self.write({f"{folder}/vendor": ids[0], f"{folder}/class": ids[1]})
        self.write({f"dev/nvidia{name}": "" for name in ("ctl", "-uvm", *range(in_container))})
