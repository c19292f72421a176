"""Numba's cache of compiled kernels."""

from numba.core import caching

from embedline.models.kernels import native

KERNEL = """
from embedline.models.kernels.native import kernel

@kernel
def answer():
    return VALUE
"""


def build(folder, value):
    """`value` stands for a constant that is imported from the file beside the kernel's."""
    (folder / "kernel.py").write_text(KERNEL)
    (folder / "constants.py").write_text(f"VALUE = {value}")
    native._digest_of_sources.cache_clear()
    names = {"__name__": __name__, "VALUE": value}
    exec(compile(KERNEL, folder / "kernel.py", "exec"), names)
    return names["answer"]


def test_a_change_in_another_file_is_noticed(tmp_path):
    assert build(tmp_path, 1)() == 1
    assert (again := build(tmp_path, 1))() == 1 and again.stats.cache_hits
    assert build(tmp_path, 2)() == 2


def test_with_no_folder_to_write_it_warns_and_runs(tmp_path, monkeypatch, caplog):
    def refuse(locator):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", refuse)
    assert build(tmp_path, 3)() == 3 and "NUMBA_CACHE_DIR" in caplog.text
