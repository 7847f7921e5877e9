"""Checks each thing that export and the adb engine need, and says how to get what is missing."""

import platform
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from qnn_llama.errors import QnnLlamaError
from qnn_llama.htp.compiler import qairt_version
from qnn_llama.htp.libraries import library_folder
from qnn_llama.targets.adb.build import BUILD_COMMAND, android_agent
from qnn_llama.targets.adb.checks import Phone, check_abi, free_bytes, megabytes, memory_bytes
from qnn_llama.targets.adb.device import DeviceError, find_adb, find_device
from qnn_llama.targets.adb.sdk import agent_libraries, check_release, sdk_version
from qnn_llama.targets.native.libraries import ANDROID_QAIRT


@dataclass(frozen=True)
class Finding:
    subject: str
    ok: bool
    detail: str  # what was found, or else what is missing and how to get it


def examine(serial: str | None = None, sdk: Path | None = None) -> list[Finding]:
    """`sdk` defaults to the one that the agent was built with. Nothing is pushed or built."""
    doctor = _Doctor(serial, sdk)
    checks = {
        "host": doctor.host,
        "adb": find_adb,
        "phone": doctor.phone,
        "agent": doctor.agent,
        "sdk": doctor.sdk,
    }
    return [_finding(subject, check) for subject, check in checks.items()]


def _finding(subject: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(subject, True, check())
    except (QnnLlamaError, OSError) as problem:
        return Finding(subject, False, str(problem))


class _Doctor:
    """Later checks use what earlier ones found."""

    def __init__(self, serial: str | None, sdk: Path | None) -> None:
        self._serial, self._sdk = serial, sdk
        self._compiler = "0.0"
        self._phone: Phone | None = None
        self._agent: Path | None = None

    def host(self) -> str:
        folder = library_folder()
        self._compiler = qairt_version()  # loads the libraries
        host = f"{platform.system()} {platform.machine()}"
        return f"{host} runs QAIRT {self._compiler}'s compiler from {folder}"

    def phone(self) -> str:
        phone = self._phone = Phone.ask(find_device(self._serial))
        check_abi(phone)
        if phone.soc and not phone.chip:
            raise DeviceError(f"{phone} has {phone.unknown_chip}. Use a Snapdragon phone.")
        chip = f"{phone.chip}, Hexagon v{phone.chip.hexagon}" if phone.chip else "a chip that it doesn't name"
        total, available = map(megabytes, memory_bytes(phone.device))
        return (
            f"{phone}{', an x86 that would run the emulator,' * phone.emulated} has {chip}, {available} of "
            f"{total} of memory available, and {megabytes(free_bytes(phone.device))} of storage free"
        )

    def agent(self) -> str:
        self._agent, sdk = android_agent()
        self._sdk = self._sdk or sdk
        return f"built for Android in {self._agent}"

    def sdk(self) -> str:
        if not (self._sdk or self._agent):
            raise DeviceError(
                f"Only a phone needs QNN's Android libraries. `{BUILD_COMMAND}` fetches them with Maven, or takes "
                "them from the QAIRT SDK that --sdk names."
            )
        check_release(self._sdk, self._compiler)
        release = sdk_version(self._sdk) if self._sdk else ANDROID_QAIRT
        found = f"QAIRT {release} in {self._sdk or self._agent}"
        if not (self._phone and self._phone.chip):
            return found
        agent_libraries(self._agent or Path(), self._sdk, self._phone.chip, self._compiler)
        return f"{found} has the libraries for {self._phone.chip.name}"
