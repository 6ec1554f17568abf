import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rig import caseless


@pytest.mark.linux
def test_a_file_is_never_missing_while_it_is_replaced(tmp_path, children):
    with caseless.folder(tmp_path, children) as folder, ThreadPoolExecutor(2) as pool:
        file, draft = folder / "file", folder / "draft"
        file.write_text("0")

        def read_until(wanted, started):
            started.wait()
            while file.read_text() != wanted:
                pass

        for version in map(str, range(1, 301)):
            draft.write_text(version)
            started = threading.Barrier(3)
            readers = [pool.submit(read_until, version, started) for _ in range(2)]
            started.wait()
            file.read_text()  # By now the readers are at all stages of a read.
            draft.replace(file)
            for reader in readers:
                reader.result()
