"""Tells whether a process on macOS is a forked child, where loading Metal would abort it."""

import ctypes
import os
import sys

# From <sys/proc_info.h>. The info is a struct proc_bsdshortinfo, of 32-bit words.
PROC_PIDT_SHORTBSDINFO, INFO_WORDS, FLAGS_WORD, PROC_FLAG_EXEC = 13, 16, 8, 0x4000


def is_forked_on_macos() -> bool:
    """It asks the kernel, because the fork may have come before fastq4 was imported."""
    if sys.platform == "darwin":
        info = (ctypes.c_uint32 * INFO_WORDS)()
        size = ctypes.sizeof(info)
        query = ctypes.CDLL(None).proc_pidinfo
        if query(os.getpid(), PROC_PIDT_SHORTBSDINFO, ctypes.c_uint64(0), info, size) == size:
            return not info[FLAGS_WORD] & PROC_FLAG_EXEC  # `fork` clears it, and `exec` sets it
    return False
