# @package _global_
task: evaluate
