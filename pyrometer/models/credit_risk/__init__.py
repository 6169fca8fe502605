"""Credit risk: each applicant's probability of default."""
