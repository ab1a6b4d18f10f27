from ehrpipe.cli.terminal import show_summary
from ehrpipe.report.markdown import verdict_markdown
from ehrpipe.report.page import render_report
from tests.report.summaries import check, validated


def test_every_warning_is_shown_however_many_there_are(capsys):
    names = [f"after_death:table{number:02d}" for number in range(30)]
    summary = validated(checks=[check(name, "warn", 1, 100) for name in names])
    show_summary(summary, {})
    for shown in (capsys.readouterr().out, verdict_markdown(summary), render_report(summary)):
        assert [name for name in names if name not in shown] == []
