"""The items of TRIPOD+AI (Collins et al., BMJ 2024), in our own words, with what a run knows."""

from collections.abc import Collection

from ehrpipe.report import card, findings, performance
from ehrpipe.report.first_page import FirstPage
from ehrpipe.report.formatting import counted, listed, task_horizons
from ehrpipe.results.summary import Summary

ITEMS = {
    "1": "Does the title name the kind of study, the patients and the outcome?",
    "2": "What does the abstract say?",
    "3a": "Which clinical problem calls for this model, and which models exist already?",
    "3b": "For whom is the model meant, who would use it, and at which point of care?",
    "3c": "Which inequalities between groups of patients are known here?",
    "4": "What did the study set out to do?",
    "5a": "Where do the data come from, and why do they suit the question?",
    "5b": "Which period do the data cover, and when did follow-up end?",
    "6a": "In which kind of care, and at how many sites, were the data collected?",
    "6b": "Who could enter the study?",
    "6c": "Which treatments did patients get, and how did the model deal with them?",
    "7": "How were the data cleaned and checked?",
    "8a": "What is the outcome, and over what time?",
    "8b": "If people judged the outcome, who were they?",
    "8c": "Was the outcome settled without sight of the predictors?",
    "9a": "How were the candidate predictors chosen?",
    "9b": "What are the predictors, and when were they measured?",
    "9c": "If people judged a predictor, who were they?",
    "10": "Why is the sample large enough?",
    "11": "What was done about missing data?",
    "12a": "Which data were used for what?",
    "12b": "How were the predictors coded and transformed?",
    "12c": "What kind of model is it, and how was it built and tuned?",
    "12d": "How were differences between sites or other clusters handled?",
    "12e": "Which measures and plots judge the model?",
    "12f": "Was the model updated after it was evaluated?",
    "12g": "How were the evaluated risks computed?",
    "13": "Was anything done about the outcome being rare?",
    "14": "What was done to make the model fair?",
    "15": "What does the model give, and how were any thresholds chosen?",
    "16": "How do the data for evaluation differ from those for development?",
    "17": "Who approved the study, and did patients consent?",
    "18a": "Who paid for the study, and what part did they play?",
    "18b": "Which competing interests do the authors have?",
    "18c": "Where is the protocol?",
    "18d": "Where is the study registered?",
    "18e": "Can others get the data?",
    "18f": "Can others get the code?",
    "19": "How did patients or the public take part?",
    "20a": "How many patients were left at each step, and how many had the outcome?",
    "20b": "What were the patients like?",
    "20c": "How do the patients for evaluation compare with those for development?",
    "21": "How many patients and outcomes went into each analysis?",
    "22": "How can others compute the model's risks?",
    "23a": "How well does the model do, overall and in groups of patients?",
    "23b": "How does its performance vary between sites or other clusters?",
    "24": "What came of any updating?",
    "25": "What do the results mean, also for fairness?",
    "26": "What limits the study?",
    "27a": "What should a user do about poor or absent input?",
    "27b": "What must a user do, and know, to use the model?",
    "27c": "What research should come next?",
}


def _sizes(summary: Summary) -> str:
    return " ".join(
        f"{outcome['name']}, {name}: {counted(split['subjects'], 'subjects')} and "
        f"{counted(split['landmarks'], 'landmarks')}, {split['outcomes']:,} with the outcome."
        for outcome in summary.by_outcome or ()
        for name, split in outcome["cohort"].items()
        if split["landmarks"] and name != "all"
    )


def _period(summary: Summary) -> str:
    if not (months := (summary.histograms or {}).get("visits_per_month")):
        return ""
    return (
        f"The delivery's visits end from {months[0][0] // 12} to {months[-1][0] // 12}, "
        "by the source's own dates, which may be shifted."
    )


def answers(summary: Summary, first: FirstPage, files: Collection[str]) -> dict[str, str]:
    """By item. `summary` has no small count, and `files` are those of the export."""

    def see(*starts: str) -> str:
        names = [name for name in files if name.startswith(starts) and name.endswith(".csv")]
        return f"See {listed(names)}." if names else ""

    task, entries = summary.task, card.entries(summary)
    horizons = performance.horizons(summary)
    groups = list(dict.fromkeys(name for each in horizons for name in each.get("subgroups", ())))
    about_data = ("Data", "Task", "Landmarks", "Censoring rule", "Hidden from the model")
    method = " ".join(f"{name}: {text}" for name, text in entries.items() if name not in about_data)
    warned = [f"“{finding.title}”" for finding in findings.actions(summary).misleading]
    hidden = listed(task.get("excluded", ()))
    aim = "evaluates" if summary.evaluated else "develops and evaluates"
    return {
        "4": f"It {aim} a prediction model. {first.question}",
        "5a": f"Routine records, in the tables {listed(list(summary.ledger))}.",
        "5b": f"{_period(summary)} {summary.follow_up or ''}",
        "6b": f"The rules, in order: {'; '.join(s['rule'] for s in summary.attrition or ())}.",
        "7": f"Every row was kept, or set aside for a counted reason. {first.data.headline}. "
        + (f"These checks did not hold: {listed(warned)}." if warned else ""),
        "8a": f"{task['outcome']} The risk is given within {task_horizons(task)}.",
        "8c": "A fixed rule reads it from the records, with no sight of any risk.",
        "9a": "None was chosen by hand: the candidates are the mapped codes that enough subjects "
        "of train have." + (f" Hidden from the model: {hidden}." if hidden else ""),
        "9b": f"Each is what the records held at the landmark, and nothing later. Landmarks: "
        f"{task['landmarks']} The vocabulary has {summary.vocabulary or 0:,} entries.",
        "10": f"All eligible subjects of the delivery were used. {see('sample_size')}",
        "11": "Nothing was imputed: the model reads a test or code as present or absent. "
        "Short follow-up is censored, and not dropped. Table 1 gives the missing shares.",
        "12a": f"{entries['Data']} {summary.validation or ''}",
        "12b": "A value is replaced by its rank among the values of train, as a normal score or a "
        "bin. Ages stop at 90.",
        "12c": method,
        "12e": f"{listed([metric.name for metric in performance.METRICS])}, with calibration and "
        "decision curves. All are weighted for censoring, with 95% intervals from influence "
        "functions, clustered by subject.",
        "12f": "Not in this run.",
        "12g": f"By ehrpipe {summary.ehrpipe}, in run {summary.run}.",
        "13": "The outcomes were not balanced. Where a fit draws a sample, it is weighted back.",
        "14": f"Performance is given by {listed(['sex', 'age', *groups])}. The fit has no "
        "constraint of fairness.",
        "15": f"The cumulative incidence within {task_horizons(task)}. {see('thresholds')}",
        "16": summary.validation or "",
        "20a": see("figures/flow"),
        "20b": see("table1"),
        "20c": "" if summary.evaluated else see("table1_by_split"),
        "21": _sizes(summary),
        "22": f"{see('coefficients', 'baseline')} `ehrpipe export-model` writes the whole model.",
        "23a": f"{' '.join(first.results)} {see('metrics')}",
        "23b": f"By {listed(groups)}. {see('metrics')}" if groups else "",
        "26": " ".join(card.limits(summary)),
        "27a": "`ehrpipe predict` checks a delivery against the training data, and scores none "
        "that fails.",
    }
