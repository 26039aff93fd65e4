# Sourced by .ci/run. It runs the tests of threads and forks on a Python without the GIL.

free_threaded() {
  step "Threads and forks on free-threaded Python"
  local python=$work/free-threaded/bin/python
  # It needs its own pip, because another Python's would choose wheels that need the GIL.
  conda "$work/free-threaded" python-freethreading pip
  building free-threaded "FASTQ4_ISAS=$isa" \
    "$python" -m pip install -q --no-compile . hypothesis pytest pytest-xdist
  "$python" -c "import sys, fastq4; assert not sys._is_gil_enabled(), 'the GIL is on'"
  "$python" -m pytest -n 0 -m "not (slow or emulated)" \
    tests/native/test_processes.py tests/native/test_signals.py tests/native/test_stress_threads.py
}
