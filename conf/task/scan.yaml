# @package _global_
task: scan
