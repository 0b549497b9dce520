"""The science, one package a task. The machinery finds each by its folder."""
