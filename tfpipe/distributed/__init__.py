"""The ranks of a job: who they are, how they meet and talk, and which devices they use."""
