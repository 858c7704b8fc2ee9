"""From samples to a verdict, by statistical tests whose false-alarm rate is known.

Subtract the law's mean from correct samples and divide by its std, and they are independent
standard normals. Each test looks for one way in which they are not, and gives a normal score.
Bonferroni's rule turns the rate of false alarms into the score at which a test fails. If none
fails, the verdict is a pass only if the sample was large enough to show an error that matters.

Start at `judge`, in verdict.py. In the order of the work:

- law.py: the law that samples should follow, and how closely.
- evidence.py: reads the samples in chunks, and keeps a summary of bounded size.
- scores.py: turns each kind of statistic into a normal score.
- findings.py: finds the worst of many scores, such as those of all boxes or all pairs of a state.
- marginal_tests.py: the mean, std and shape at each time, and the factor on x₀.
- dependence_tests.py: independence between paths, coordinates and times, and from x₀.
- power.py: what a sample of this size can show, and how large it must be to show enough.
- verdict.py: shares the false alarms among the tests, and writes the report.
"""
