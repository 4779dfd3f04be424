"""`history`: measuring each layer over a run, finding anomalies, and showing both as a table or a plot."""
