"""Scores by episode and opponent, yardsticks, the league table and the report."""
