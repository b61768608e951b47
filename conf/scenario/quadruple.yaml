name: quadruple
