import logging

from zoo.observe.logs import log, show


def test_a_line_that_no_handler_would_take_is_printed(capsys, monkeypatch):
    records, handler = [], logging.Handler(logging.WARNING)
    handler.emit = records.append
    root = logging.RootLogger(logging.INFO)
    root.addHandler(handler)
    monkeypatch.setattr(log, "parent", root)
    try:
        log.setLevel(logging.NOTSET)  # forgets which levels were on
        show("first")
        handler.setLevel(logging.INFO)
        show("second")
    finally:
        monkeypatch.undo()
        log.setLevel(logging.NOTSET)
    assert capsys.readouterr().out == "first\n" and [record.getMessage() for record in records] == ["second"]
