"""Whether a phone can run a bundle, found out before anything is pushed."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from qnn_llama.bundle.chips import CPU, Chip, chip_of_part
from qnn_llama.progress import Progress
from qnn_llama.targets.adb.device import HOME, Device, DeviceError, quoted

ANDROID_ABI, EMULATOR_ABI = "arm64-v8a", "x86_64"


@dataclass(frozen=True)
class Phone:
    device: Device
    model: str
    abi: str
    soc_maker: str
    soc: str  # empty before Android 12

    @classmethod
    def ask(cls, device: Device) -> "Phone":
        names = ("ro.product.model", "ro.product.cpu.abi", "ro.soc.manufacturer", "ro.soc.model")
        return cls(device, *device.properties(*names))

    @property
    def chip(self) -> Chip | None:
        return chip_of_part(self.soc)

    @property
    def unknown_chip(self) -> str:
        return f"{self.soc_maker} {self.soc}, which has no Hexagon NPU that the compiler knows"

    @property
    def emulated(self) -> bool:
        """No Snapdragon is an x86, so such a device can only run Qualcomm's emulator."""
        return self.abi == EMULATOR_ABI

    def __str__(self) -> str:
        return f"{self.model or 'The device'} ({self.device.serial})"


def check_abi(phone: Phone) -> None:
    if phone.abi not in (ANDROID_ABI, EMULATOR_ABI):
        raise DeviceError(f"{phone} has the ABI {phone.abi!r}, and 64-bit Android ({ANDROID_ABI}) is needed.")


def check_chip(phone: Phone, wanted: Chip, bundle: Path, progress: Progress) -> None:
    """A context binary loads only on the chip that it was compiled for; elsewhere QNN gives error 5005."""
    check_abi(phone)
    if wanted == CPU:
        progress.note(f"{phone} has none of the model's NPUs, so it runs on the CPU.")
    elif not phone.soc:
        progress.note(f"{phone} doesn't name its chip. If it isn't {wanted}, the bundle won't load.")
    elif phone.chip is None:
        raise DeviceError(
            f"The bundle is compiled for {wanted}, and {phone} has {phone.unknown_chip}. "
            "Use a Snapdragon phone, and recompile for it with "
            f"`{quoted('qnn-llama', 'export', bundle, '--soc')} CHIP`. With cpu as CHIP, this one runs it too."
        )
    elif phone.chip != wanted:
        name = phone.chip.name
        command = quoted("qnn-llama", "export", bundle, "--soc", name, "-o", f"{bundle}-{name}")
        raise DeviceError(
            f"The bundle is compiled for {wanted}, and {phone} has {phone.chip}. "
            f"Recompile its quantized weights with `{command}`."
        )


def memory_bytes(device: Device) -> tuple[int, int]:
    """In all, and available now."""
    sizes = dict(re.findall(r"^(\w+): +(\d+) kB", device.shell("cat /proc/meminfo"), re.MULTILINE))
    return int(sizes["MemTotal"]) << 10, int(sizes["MemAvailable"]) << 10


def check_memory(phone: Phone, needed: int, progress: Progress) -> None:
    total, available = memory_bytes(phone.device)
    problem = f"The model needs {megabytes(needed)} of memory, and {phone} has"
    if needed > total:
        raise DeviceError(
            f"{problem} {megabytes(total)} in all. Export with --ptq 16a4w_block or a smaller --context."
        )
    if needed > available:  # Android makes room by ending apps, so this may well work
        progress.note(f"{problem} {megabytes(available)} available. Close apps if it doesn't load.")


def free_bytes(device: Device, folder: PurePosixPath = HOME.parent) -> int:
    # -P keeps an entry on one line: filesystem, size, used, available, ...
    return int(device.shell(quoted("df", "-Pk", folder)).splitlines()[-1].split()[3]) << 10


def megabytes(size: int) -> str:
    return f"{-(-size // 10**6):,} MB"
