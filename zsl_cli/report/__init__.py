"""The self-contained HTML report, and the templates and style that the review page shares with it."""
