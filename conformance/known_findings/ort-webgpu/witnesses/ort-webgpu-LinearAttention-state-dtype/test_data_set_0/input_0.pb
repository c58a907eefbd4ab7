
BqueryJ<l.t.d.g.W.].~.i.X.j.`.r.i.b.m.v.].X.a.c.^.c.X.^.i.k.l.m.m.p.