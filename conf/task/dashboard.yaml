# @package _global_
task: dashboard
