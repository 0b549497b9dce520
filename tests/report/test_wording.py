from fedsmear.report.wording import worst_lab


def labs_with(*accuracies):
    return {
        f"lab {number}": {"images": 10, "models": {"fused": {"accuracy": {"value": value}}}}
        for number, value in enumerate(accuracies, 1)
    }


def test_no_lab_is_called_the_worst_where_all_tie():
    assert worst_lab(labs_with(0.9, 0.8, 0.9)) == "The worst lab is lab 2, with an accuracy of 80.0%."
    assert worst_lab(labs_with(1, 1)) == "There is no worst lab: each has an accuracy of 100.0%."
